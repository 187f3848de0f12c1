// Package alike saves memory among values that never change, by having them share
// the parts in which they are equal. The pods of one template differ in little.
package alike

import "reflect"

// Share makes each string, map, slice and pointer in *value that equals its
// counterpart in *model refer to the model's memory. Both are pointers to the same
// type, or nothing is done. Nobody else may be using value, and afterwards nobody
// may edit what either refers to. The model is only read.
func Share(value, model any) {
	if v, m := reflect.ValueOf(value), reflect.ValueOf(model); m.IsValid() && v.Type() == m.Type() {
		share(v.Elem(), m.Elem())
	}
}

func share(v, model reflect.Value) {
	switch kind := v.Kind(); {
	case !v.CanSet():
	case kind == reflect.Struct:
		for i := range v.NumField() {
			share(v.Field(i), model.Field(i))
		}
	case kind == reflect.String:
		if s := model.String(); s != "" && s == v.String() {
			v.SetString(s)
		}
	case kind != reflect.Map && kind != reflect.Slice && kind != reflect.Pointer, v.IsNil(), model.IsNil():
	case equal(v, model):
		v.Set(model)
	case kind == reflect.Pointer:
		share(v.Elem(), model.Elem())
	case kind == reflect.Slice && v.Type().Elem().Kind() != reflect.Uint8:
		for i := range min(v.Len(), model.Len()) {
			share(v.Index(i), model.Index(i))
		}
	}
}

func equal(a, b reflect.Value) bool {
	if a.Kind() == reflect.Slice {
		return a.Len() == b.Len() && reflect.DeepEqual(a.Addr().Interface(), b.Addr().Interface()) // an address is not copied
	}
	return reflect.DeepEqual(a.Interface(), b.Interface())
}
