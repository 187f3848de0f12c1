package manifest

import (
	"cmp"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"math"
	"reflect"
	"slices"
	"strconv"
	"strings"

	"go.yaml.in/yaml/v3"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/kubernetes/scheme"

	"github.com/wherry-k8s/wherry/internal/base/weight"
)

// object reads a document or an item of a list, which may take its apiVersion and kind from the list.
func (r *reader) object(node *yaml.Node, apiVersion, kind string) {
	node = cmp.Or(node.Alias, node)
	r.enter(node)
	defer r.leave()
	if r.stopped || node.ShortTag() == "!!null" {
		return
	}
	if node.Kind == yaml.SequenceNode {
		for _, item := range node.Content {
			r.object(item, apiVersion, kind)
		}
		return
	}
	if node.Kind != yaml.MappingNode {
		r.problem(node.Line, "", "this is text, not an object: an object has apiVersion, kind and metadata, and a comment starts with #")
		return
	}
	before := len(r.problems)
	entries := r.entries(node, "")
	var items *yaml.Node
	for _, e := range entries {
		switch e.key.Value {
		case "apiVersion":
			apiVersion = e.value.Value
		case "kind":
			kind = e.value.Value
		case "items":
			items = e.value
		}
	}
	switch {
	case len(r.problems) > before:
	case kind == "":
		r.missing(node, entries, "kind", "Deployment")
	case strings.HasSuffix(kind, "List") && items != nil:
		r.object(items, apiVersion, strings.TrimSuffix(kind, "List"))
	case kind == "Kustomization" && strings.HasPrefix(apiVersion, "kustomize.config.k8s.io/"):
		r.problem(node.Line, "", "this is a Kustomization: pipe in the output of `kubectl kustomize`, with -f -")
	case apiVersion == "":
		r.missing(node, entries, "apiVersion", "apps/v1")
	default:
		r.secret = strings.EqualFold(kind, "Secret")
		content, _ := r.value(node, typeOf(schema.FromAPIVersionAndKind(apiVersion, kind)), "").(map[string]any)
		if len(r.problems) > before {
			return
		}
		obj := Object{&unstructured.Unstructured{Object: content}, r.file, node}
		obj.SetAPIVersion(apiVersion)
		obj.SetKind(kind)
		if obj.GetName() == "" {
			r.problem(node.Line, "metadata.name", "missing: give the %s a name", kind)
		}
		r.objects = append(r.objects, obj)
	}
}

func (r *reader) missing(node *yaml.Node, entries []entry, field, example string) {
	for _, e := range entries {
		if e.key.Value != field && Nearest(e.key.Value, []string{field}) != "" {
			r.problem(e.key.Line, e.key.Value, "unknown field: did you mean %q?", field)
			return
		}
	}
	r.problem(node.Line, field, "missing: add a line such as `%s: %s`, or remove a stray --- above", field, example)
}

// custom is what is known of a kind that is not built in.
type custom struct {
	Metadata metav1.ObjectMeta `json:"metadata"`
}

func typeOf(gvk schema.GroupVersionKind) reflect.Type {
	if t := scheme.Scheme.AllKnownTypes()[gvk]; t != nil {
		return t
	}
	return reflect.TypeFor[custom]()
}

// enter counts a value against the limits, and stops the reader if it is past them.
// That also ends an alias that contains itself.
func (r *reader) enter(node *yaml.Node) {
	r.values++
	r.depth++
	if r.depth > maxDepth || r.values > r.size+maxExpansion {
		r.problem(node.Line, "", "too large or too deep with aliases expanded: use fewer of them, and at most %d levels", maxDepth)
		r.stopped = true
	}
}

func (r *reader) leave() { r.depth-- }

type entry struct{ key, value *yaml.Node }

// entries returns a mapping's own entries, and then those that it merges with <<.
func (r *reader) entries(node *yaml.Node, path string) (entries []entry) {
	r.enter(node)
	defer r.leave()
	if r.stopped {
		return nil
	}
	lines := map[string]int{}
	var merged []*yaml.Node
	for pair := range slices.Chunk(node.Content, 2) {
		key, value := cmp.Or(pair[0].Alias, pair[0]), cmp.Or(pair[1].Alias, pair[1])
		switch first, repeated := lines[key.Value]; {
		case key.Kind != yaml.ScalarNode:
			r.problem(key.Line, path, "this looks like a template: render it first, or put the value in quotes")
		case key.Tag == "!!merge" && value.Kind == yaml.SequenceNode:
			merged = append(merged, value.Content...)
		case key.Tag == "!!merge":
			merged = append(merged, value)
		case strings.HasPrefix(key.Value, "\u00a0"):
			r.problem(key.Line, path, "%s", foreign(key.Value))
		case repeated && path == "":
			r.problem(key.Line, key.Value, "already given on line %d: remove one, or put --- between two objects", first)
		case repeated:
			r.problem(key.Line, join(path, key.Value), "already given on line %d: remove one", first)
		default:
			lines[key.Value], entries = key.Line, append(entries, entry{key, value})
		}
	}
	for _, source := range merged {
		source = cmp.Or(source.Alias, source)
		if source.Kind != yaml.MappingNode {
			r.problem(source.Line, path, "<< can only merge a map: point it at one")
			continue
		}
		for _, e := range r.entries(source, path) {
			r.enter(e.key)
			if _, overridden := lines[e.key.Value]; !r.stopped && !overridden {
				lines[e.key.Value], entries = e.key.Line, append(entries, e)
			}
			r.leave()
		}
	}
	return entries
}

func join(path, key string) string { return strings.TrimPrefix(path+"."+key, ".") }

// value converts a node to what JSON would give, and checks it against t unless that is nil.
func (r *reader) value(node *yaml.Node, t reflect.Type, path string) any {
	node = cmp.Or(node.Alias, node)
	r.enter(node)
	defer r.leave()
	if r.stopped {
		return nil
	}
	for t != nil && t.Kind() == reflect.Pointer {
		t = t.Elem()
	}
	if t != nil && reflect.PointerTo(t).Implements(reflect.TypeFor[json.Unmarshaler]()) {
		return r.parsed(node, t, path)
	}
	switch {
	case node.Kind == yaml.ScalarNode:
		return r.scalar(node, t, path)
	case node.Kind == yaml.SequenceNode && (t == nil || shape(t) == aList):
		if t != nil {
			t = t.Elem()
		}
		list := make([]any, 0, len(node.Content))
		for i, item := range node.Content {
			at := fmt.Sprintf("%s[%d]", path, i)
			if t != nil && item.ShortTag() == "!!null" {
				r.problem(item.Line, at, "an empty item: fill it in, quote it, or remove the dash")
			}
			list = append(list, r.value(item, t, at))
		}
		return list
	case node.Kind == yaml.MappingNode && (t == nil || shape(t) == aMap):
		return r.mapping(node, t, path)
	case node.Kind == yaml.MappingNode && shape(t) == aList:
		r.problem(node.Line, path, "must be a list: start each item with a dash")
	case shape(t) == aMap:
		r.problem(node.Line, path, "must be a map, not a list: remove the dashes")
	case shape(t) == aText:
		r.problem(node.Line, path, "must be text: put it in quotes, or after a | if it has several lines")
	default:
		r.problem(node.Line, path, "must be %s", shape(t))
	}
	return nil
}

func (r *reader) mapping(node *yaml.Node, t reflect.Type, path string) map[string]any {
	var fields map[string]reflect.Type
	if t != nil && t.Kind() == reflect.Struct {
		fields = fieldsOf(t)
	}
	m := map[string]any{}
	for _, e := range r.entries(node, path) {
		name := e.key.Value
		inner := fields[name]
		switch {
		case t == nil:
		case t.Kind() == reflect.Map:
			inner = t.Elem()
		case inner == nil && t != reflect.TypeFor[custom]():
			r.problem(e.key.Line, join(path, name), "unknown field: %s", remedy(name, path, fields))
			continue
		}
		switch v := r.value(e.value, inner, join(path, name)); {
		case v != nil || inner == nil:
			m[name] = v
		case t.Kind() == reflect.Map && shape(inner) == aText:
			m[name] = ""
		}
	}
	return m
}

// parsed reads a value of a type with a syntax of its own, such as a quantity or a time.
func (r *reader) parsed(node *yaml.Node, t reflect.Type, path string) any {
	v := r.value(node, nil, path)
	data, _ := json.Marshal(v) // it holds only JSON's types
	if t == reflect.TypeFor[resource.Quantity]() && weight.Extreme(data) {
		r.problem(node.Line, path, "%v", weight.ErrExtreme)
		return v
	}
	switch err := json.Unmarshal(data, reflect.New(t).Interface()); {
	case err == nil:
	case t == reflect.TypeFor[resource.Quantity]():
		r.problem(node.Line, path, "%s is not a quantity: write it like 250m, 2, 512Mi or 1G", r.show(node))
	case t.Name() == "IntOrString":
		r.problem(node.Line, path, "must be a whole number, a name or a percentage, not %s", r.show(node))
	default:
		r.problem(node.Line, path, "%v", err)
	}
	return v
}

func (r *reader) scalar(node *yaml.Node, t reflect.Type, path string) any {
	v, is := r.resolve(node, path)
	if t == nil || v == nil {
		return v
	}
	switch want := shape(t); {
	case want == aText && is != aText && r.secret:
		r.problem(node.Line, path, "must be text, but reads as %s: put it in quotes", is)
	case want == aText && is != aText:
		r.problem(node.Line, path, "must be text, but reads as %s: quote it, as %q", is, node.Value)
	case t.Kind() == reflect.Slice && want == aText:
		if _, err := base64.StdEncoding.DecodeString(v.(string)); err != nil {
			r.problem(node.Line, path, "is not base64: encode it, or put a Secret's plain text under stringData")
		}
	case want == is && t.Kind() == reflect.Int32 && v.(int64) != int64(int32(v.(int64))):
		r.problem(node.Line, path, "%s is out of range: the most is %d", r.show(node), math.MaxInt32)
	case want == is:
	case foreign(node.Value) != "":
		r.problem(node.Line, path, "%s", foreign(node.Value))
	case want == aList:
		r.problem(node.Line, path, "must be a list: put it in [brackets], or start each item with a dash")
	case want == aMap:
		r.problem(node.Line, path, "must be a map: write `key: value`, with a space after the colon, on indented lines")
	case node.Style&(yaml.SingleQuotedStyle|yaml.DoubleQuotedStyle) != 0:
		r.problem(node.Line, path, "must be %s, not the text %s: write it without quotes", want, r.show(node))
	default:
		r.problem(node.Line, path, "must be %s, not %s", want, r.show(node))
	}
	return v
}

// resolve reads a scalar as kubectl does, by the rules of YAML 1.1, but keeps dates as text.
func (r *reader) resolve(node *yaml.Node, path string) (any, string) {
	switch node.ShortTag() {
	case "!!null":
		if node.Anchor != "" && node.Value == "" {
			r.problem(node.Line, path, "& starts an anchor, and leaves the value empty: if it is text, put it in quotes")
		}
		return nil, ""
	case "!!str", "!!bool", "!!timestamp", "!!merge":
		if node.Style == 0 || node.Tag == "!!bool" {
			switch node.Value {
			case "true", "True", "TRUE", "yes", "Yes", "YES", "y", "Y", "on", "On", "ON":
				return true, aTruth
			case "false", "False", "FALSE", "no", "No", "NO", "n", "N", "off", "Off", "OFF":
				return false, aTruth
			}
		}
		return node.Value, aText
	case "!!int", "!!float":
		var whole int64
		var number float64
		switch {
		case node.Decode(&number) != nil || math.IsInf(number, 0) || math.IsNaN(number):
		case number == math.Trunc(number) && math.Abs(number) <= math.MaxInt64 && node.Decode(&whole) == nil:
			return whole, aWholeNumber
		default:
			return number, "a number"
		}
		r.problem(node.Line, path, "%s is not a number that JSON can hold: if it is text, put it in quotes", r.show(node))
		return nil, ""
	case "!!binary":
		var text string
		if node.Decode(&text) == nil {
			return text, aText
		}
	}
	r.problem(node.Line, path, "! starts a tag, and this one is not understood: if it is text, put the value in quotes")
	return nil, ""
}

func (r *reader) show(node *yaml.Node) string {
	if r.secret || node.Kind != yaml.ScalarNode || len(node.Value) > 60 {
		return "this value"
	}
	return strconv.Quote(node.Value)
}

// The shapes of values, as messages name them.
const (
	aText        = "text"
	aWholeNumber = "a whole number"
	aTruth       = "true or false"
	aList        = "a list"
	aMap         = "a map"
)

func shape(t reflect.Type) string {
	switch t.Kind() {
	case reflect.String:
		return aText
	case reflect.Bool:
		return aTruth
	case reflect.Struct, reflect.Map:
		return aMap
	case reflect.Slice:
		if t.Elem().Kind() == reflect.Uint8 {
			return aText
		}
		return aList
	}
	return aWholeNumber
}
