package check

import (
	"fmt"
)

// A Union tracks a struct of which exactly one member may be set.
type Union struct {
	f    Field
	noun string
	set  bool
}

// Union starts on the members of f, each of which is a type of noun.
func (f Field) Union(noun string) Union { return Union{f: f, noun: noun} }

// Member validates the member of u with the given name, if it is set and is
// the first that is. Later ones are forbidden. validate may be nil.
func Member[T any](u *Union, name string, value *T, validate func(Field, *T)) {
	switch {
	case value == nil:
	case u.set:
		u.f.At(name).Forbidden(fmt.Sprintf("may not specify more than 1 %s type", u.noun))
	default:
		u.set = true
		if validate != nil {
			validate(u.f.At(name), value)
		}
	}
}

// Require reports a union with no member.
func (u *Union) Require() {
	if !u.set {
		u.f.Required(fmt.Sprintf("must specify a %s type", u.noun))
	}
}

// Count returns how many of the conditions hold.
func Count(conditions ...bool) int {
	n := 0
	for _, c := range conditions {
		if c {
			n++
		}
	}
	return n
}
