package check

import (
	"bytes"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"k8s.io/apimachinery/pkg/api/equality"
	"k8s.io/apimachinery/pkg/util/intstr"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/apimachinery/pkg/util/validation/field"
)

// Negative is upstream's complaint about a number below zero.
const Negative = "must be greater than or equal to 0"

type integer interface{ ~int32 | ~int64 }

// Present reports an empty value as required, and returns whether there is one.
func (f Field) Present(value string) bool {
	if value == "" {
		f.Required("")
	}
	return value != ""
}

// MaxBytes limits the length of a string.
func (f Field) MaxBytes(value string, limit int) {
	if len(value) > limit {
		f.TooLong(limit)
	}
}

// MaxItems limits the length of a list, and returns whether it is within the limit.
func (f Field) MaxItems(n, limit int) bool {
	if n > limit {
		f.Add(field.TooMany(f.path, n, limit))
	}
	return n <= limit
}

// OneOf checks that value is among those supported.
func OneOf[T ~string](f Field, value T, supported ...T) {
	if !slices.Contains(supported, value) {
		f.Add(field.NotSupported(f.path, string(value), slices.Clone(supported)))
	}
}

// RequiredOneOf is OneOf, except that it reports an empty value as required.
func RequiredOneOf[T ~string](f Field, value T, supported ...T) {
	if f.Present(string(value)) {
		OneOf(f, value, supported...)
	}
}

// OptionalOneOf is OneOf for a field that may be left out.
func OptionalOneOf[T ~string](f Field, value *T, supported ...T) {
	if value != nil {
		OneOf(f, *value, supported...)
	}
}

// NonNegative checks that n is 0 or more.
func NonNegative[T integer](f Field, n T) {
	if n < 0 {
		f.Invalid(n, Negative)
	}
}

// OptionalNonNegative is NonNegative for a field that may be left out.
func OptionalNonNegative[T integer](f Field, n *T) {
	if n != nil {
		NonNegative(f, *n)
	}
}

// InRange checks that lo <= n <= hi.
func InRange[T integer](f Field, n T, lo, hi int) {
	if int64(n) < int64(lo) || int64(n) > int64(hi) {
		f.Invalid(n, validation.InclusiveRangeError(lo, hi))
	}
}

// Port checks a port number.
func (f Field) Port(port int32) { InRange(f, port, 1, 65535) }

// PortOrName checks a port that is given by number or by name.
func (f Field) PortOrName(port intstr.IntOrString) {
	if port.Type == intstr.Int {
		f.Port(port.IntVal)
	} else {
		f.Is(port.StrVal, PortName)
	}
}

// CountOrPercent checks a number of pods, or a share of them.
func (f Field) CountOrPercent(v intstr.IntOrString) {
	if v.Type == intstr.Int {
		NonNegative(f, v.IntVal)
		return
	}
	for _, msg := range validation.IsValidPercent(v.StrVal) {
		f.Invalid(v, msg)
	}
}

// CountOrShare is CountOrPercent, up to 100%.
func (f Field) CountOrShare(v intstr.IntOrString) {
	f.CountOrPercent(v)
	if n, ok := percent(v); ok && n > 100 {
		f.Invalid(v, "must not be greater than 100%")
	}
}

// IsZero reports whether v stands for no pods at all, as a malformed one does.
func IsZero(v intstr.IntOrString) bool {
	if n, ok := percent(v); ok {
		return n == 0
	}
	return v.IntValue() == 0
}

func percent(v intstr.IntOrString) (int, bool) {
	if v.Type != intstr.String || len(validation.IsValidPercent(v.StrVal)) > 0 {
		return 0, false
	}
	n, _ := strconv.Atoi(strings.TrimSuffix(v.StrVal, "%")) // saturates on overflow
	return n, true
}

// Equal compares API values by meaning: 1000m is 1, and an empty list is none.
func Equal[T any](a, b T) bool { return equality.Semantic.DeepEqual(a, b) }

// Immutable checks that an update leaves a value as it was.
func Immutable[T any](f Field, value, old T) {
	if !Equal(value, old) {
		f.Invalid(value, "field is immutable")
	}
}

// A Seen is the values that a list has had so far. Its zero value is empty.
// Short lists, which most are, cost no allocation.
type Seen[T comparable] struct {
	n    int
	few  [8]T
	more map[T]struct{}
}

// Has reports whether v was added.
func (s *Seen[T]) Has(v T) bool {
	_, ok := s.more[v]
	return ok || slices.Contains(s.few[:s.n], v)
}

// Add records v, and reports whether it is new.
func (s *Seen[T]) Add(v T) bool {
	switch {
	case s.Has(v):
		return false
	case s.n < len(s.few):
		s.few[s.n] = v
		s.n++
	case s.more == nil:
		s.more = map[T]struct{}{v: {}}
	default:
		s.more[v] = struct{}{}
	}
	return true
}

// Unique records v, and reports it as a duplicate at f unless it is new.
func (s *Seen[T]) Unique(f Field, v T) {
	if !s.Add(v) {
		f.Duplicate(v)
	}
}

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

// SameEncoding is a quick test for the usual case in which an update leaves a
// large part alone. Parts for which it is false may still be [Equal].
func SameEncoding[T interface{ Marshal() ([]byte, error) }](a, b T) bool {
	x, errX := a.Marshal()
	y, errY := b.Marshal()
	return errX == nil && errY == nil && bytes.Equal(x, y)
}
