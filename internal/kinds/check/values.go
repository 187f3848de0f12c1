package check

import (
	"bytes"
	"slices"
	"strconv"
	"strings"
	"sync"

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

type message interface {
	Size() int
	MarshalToSizedBuffer([]byte) (int, error)
}

// scratch holds the buffers of SameEncoding, which a start calls for every pod.
var scratch = sync.Pool{New: func() any { return new([]byte) }}

// SameEncoding is a quick test for the usual case in which an update leaves a
// large part alone. Parts for which it is false may still be [Equal].
func SameEncoding[T message](a, b T) bool {
	size := a.Size()
	if size != b.Size() {
		return false
	}
	buffer := scratch.Get().(*[]byte)
	defer scratch.Put(buffer)
	*buffer = slices.Grow(*buffer, 2*size)
	x, y := (*buffer)[:size], (*buffer)[size:2*size]
	_, errX := a.MarshalToSizedBuffer(x)
	_, errY := b.MarshalToSizedBuffer(y)
	return errX == nil && errY == nil && bytes.Equal(x, y)
}
