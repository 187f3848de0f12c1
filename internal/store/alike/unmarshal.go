package alike

import (
	"bytes"
	"reflect"
	"strconv"
	"strings"
	"sync"

	"google.golang.org/protobuf/encoding/protowire"
)

// Message is a pointer to a struct with protobuf tags. Its Unmarshal sets the fields
// that data has and leaves the others alone, as Kubernetes' generated code does.
type Message interface{ Unmarshal(data []byte) error }

// Unmarshal decodes data into the empty value. model, of the same type, was decoded from
// modelData. Each field whose bytes are the same in both is taken from the model and never
// decoded, so the result is that of value.Unmarshal and Share, for a fraction of the work.
func Unmarshal(value, model Message, data, modelData []byte) error {
	return unmarshal(reflect.ValueOf(value).Elem(), reflect.ValueOf(model).Elem(), data, modelData)
}

// unmarshal overwrites the struct v.
func unmarshal(v, model reflect.Value, data, modelData []byte) error {
	v.Set(model)
	return patch(v, data, modelData)
}

// patch turns v, which is what oldData decodes to, into what data does. It writes to nothing that v refers to.
func patch(v reflect.Value, data, oldData []byte) error {
	if bytes.Equal(data, oldData) {
		return nil
	}
	message, fields := v.Addr().Interface().(Message), fieldsOf(v.Type())
	now, old := newRuns(data), newRuns(oldData)
	for now.number != end || old.number != end {
		number := min(now.number, old.number)
		if number == irregular || int(number) >= len(fields) || fields[number] < 0 {
			v.SetZero()
			return message.Unmarshal(data)
		}
		run, oldRun := now.take(number), old.take(number)
		if bytes.Equal(run.data, oldRun.data) {
			continue
		}
		if err := patchField(message, v.Field(fields[number]), run, oldRun); err != nil {
			return err
		}
	}
	return nil
}

func patchField(parent Message, field reflect.Value, now, old run) error {
	t, single := field.Type(), now.count == 1 && old.count == 1
	switch {
	case now.scalar || old.scalar || now.count == 0 || old.count == 0:
	case t.Kind() == reflect.Struct && single:
		return patch(field, now.next(), old.next())
	case t.Kind() == reflect.Pointer && t.Elem().Kind() == reflect.Struct && single:
		model := field.Elem()
		field.Set(reflect.New(t.Elem()))
		return unmarshal(field.Elem(), model, now.next(), old.next())
	case t.Kind() == reflect.Slice && t.Elem().Kind() == reflect.Struct && now.count <= old.count:
		items := reflect.MakeSlice(t, now.count, now.count)
		reflect.Copy(items, field)
		field.Set(items)
		for i := range now.count {
			if err := patch(items.Index(i), now.next(), old.next()); err != nil {
				return err
			}
		}
		return nil
	}
	field.SetZero()
	return parent.Unmarshal(now.data)
}

// These stand for a field's number. irregular is less than any, and end is more.
const (
	irregular protowire.Number = 0 // the data is malformed, or its fields are out of order
	end       protowire.Number = protowire.MaxValidNumber + 1
)

// run is all the entries of one field, with their tags.
type run struct {
	data   []byte
	count  int
	scalar bool // some entry has no length, and so is no message
}

// next takes the contents of the first entry.
func (r *run) next() []byte {
	_, _, tag := protowire.ConsumeTag(r.data)
	contents, n := protowire.ConsumeBytes(r.data[tag:])
	r.data = r.data[tag+n:]
	return contents
}

// runs reads a message a field at a time.
type runs struct {
	number protowire.Number // of the entry with which rest begins
	kind   protowire.Type
	size   int
	rest   []byte
}

func newRuns(data []byte) runs {
	r := runs{rest: data}
	r.peek()
	return r
}

func (r *runs) peek() {
	last := r.number
	r.number, r.kind, r.size = protowire.ConsumeField(r.rest)
	switch {
	case len(r.rest) == 0:
		r.number = end
	case r.size < 0 || r.number < last || r.number >= end:
		r.number = irregular
	}
}

// take returns the run of a field, which is empty if the message's next field is a later one.
func (r *runs) take(number protowire.Number) (taken run) {
	from := r.rest
	for r.number == number {
		taken.count++
		taken.scalar = taken.scalar || r.kind != protowire.BytesType
		r.rest = r.rest[r.size:]
		r.peek()
	}
	taken.data = from[:len(from)-len(r.rest)]
	return taken
}

// layouts holds the result of fieldsOf, by type.
var layouts sync.Map

// fieldsOf returns the index of each of a struct's fields by its protobuf number, and -1 where there is none.
func fieldsOf(t reflect.Type) []int {
	if known, ok := layouts.Load(t); ok {
		return known.([]int)
	}
	var fields []int
	for i := range t.NumField() {
		_, tag, _ := strings.Cut(t.Field(i).Tag.Get("protobuf"), ",")
		tag, _, _ = strings.Cut(tag, ",")
		if number, err := strconv.Atoi(tag); err == nil {
			for len(fields) <= number {
				fields = append(fields, -1)
			}
			fields[number] = i
		}
	}
	layouts.Store(t, fields)
	return fields
}
