package parity

import (
	"hash/fnv"
	"maps"
	"math"
	"slices"
	"strconv"
	"strings"
)

// A corruption is one change to one field, as an operation of a JSON patch.
type corruption struct {
	Op    string `json:"op"`
	Path  string `json:"path"`
	Value any    `json:"value"`

	name   string
	chosen bool // the one for its field that the golden files keep
}

// corruptions returns the ways to corrupt each field of doc, for which skip is false.
func corruptions(doc any, path string, skip func(path string, value any) bool) []corruption {
	if skip(path, doc) {
		return nil
	}
	var all []corruption
	if path != "" {
		all = corruptionsOf(doc, path)
		h := fnv.New32a()
		_, _ = h.Write([]byte(strconv.Itoa(*seed) + path))
		all[h.Sum32()%uint32(len(all))].chosen = true
	}
	switch doc := doc.(type) {
	case map[string]any:
		for _, key := range slices.Sorted(maps.Keys(doc)) {
			all = append(all, corruptions(doc[key], path+"/"+strings.NewReplacer("~", "~0", "/", "~1").Replace(key), skip)...)
		}
	case []any:
		for i, item := range doc {
			all = append(all, corruptions(item, path+"/"+strconv.Itoa(i), skip)...)
		}
	}
	return all
}

func corruptionsOf(value any, path string) []corruption {
	all := []corruption{{Op: "remove", Path: path, name: "removed"}}
	set := func(name string, to any) {
		all = append(all, corruption{Op: "replace", Path: path, Value: to, name: name})
	}
	switch value := value.(type) {
	case string:
		set("empty", "")
		set("garbled", "../Not Valid!")
		set("long", strings.Repeat("x", 300))
		if value != "" && value[0] >= '0' && value[0] <= '9' { // perhaps a quantity
			set("negative", "-1")
			set("large", "1000Gi")
		} else {
			set("other", "other")
		}
	case float64:
		set("negative", -1)
		set("zero", 0)
		set("next", value+1)
		set("large", math.MaxInt32)
	case bool:
		set("flipped", !value)
	case []any:
		if len(value) > 0 {
			all = append(all, corruption{Op: "add", Path: path + "/-", Value: value[0], name: "repeated"})
		}
	case map[string]any:
		set("empty", map[string]any{})
		all = append(all, corruption{Op: "add", Path: path + "/Not a key!", Value: "1234", name: "bad-key"})
		if path == "/metadata" {
			all = append(all, corruption{Op: "add", Path: path + "/finalizers", Value: []string{"hold"}, name: "no-domain"})
		}
	}
	return all
}
