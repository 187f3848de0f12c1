package weight

import (
	"cmp"
	"maps"
	"reflect"
	"strconv"
	"strings"
	"sync"

	"google.golang.org/protobuf/encoding/protowire"
)

// layout is a struct's fields, as JSON and protobuf name them.
type layout struct {
	byName   map[string]reflect.Type
	byNumber map[protowire.Number]reflect.StructField
}

// layouts has a layout for each reflect.Type that has been asked about.
var layouts sync.Map

func layoutOf(t reflect.Type) layout {
	if l, ok := layouts.Load(t); ok {
		return l.(layout)
	}
	l := layout{map[string]reflect.Type{}, map[protowire.Number]reflect.StructField{}}
	for f := range t.Fields() {
		name, _, _ := strings.Cut(f.Tag.Get("json"), ",")
		if name == "" && f.Anonymous && f.Type.Kind() == reflect.Struct {
			maps.Copy(l.byName, layoutOf(f.Type).byName)
		} else {
			l.byName[cmp.Or(name, f.Name)] = f.Type
		}
		if tag := strings.Split(f.Tag.Get("protobuf"), ","); len(tag) > 1 {
			number, _ := strconv.Atoi(tag[1]) // the tags are generated
			l.byNumber[protowire.Number(number)] = f
		}
	}
	layouts.Store(t, l)
	return l
}

// element returns the struct or map that t is, points to or is a list of, or else nil.
func element(t reflect.Type) reflect.Type {
	for t != nil && (t.Kind() == reflect.Pointer || t.Kind() == reflect.Slice) {
		t = t.Elem()
	}
	if t != nil && (t.Kind() == reflect.Struct || t.Kind() == reflect.Map) {
		return t
	}
	return nil
}
