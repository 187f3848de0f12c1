package weight

import (
	"bytes"
	"encoding/json"
	"errors"
	"reflect"
	"strings"

	"k8s.io/apimachinery/pkg/api/resource"
)

// ErrExtreme refuses a quantity that is [Extreme].
var ErrExtreme = errors.New("a quantity may have at most 50 digits in a row, and 3 in its exponent")

var quantity = reflect.TypeFor[resource.Quantity]()

// Extreme reports whether text has a number that is too much work as a quantity.
// To parse or compare "1e-999999999", the library writes out all of its zeros.
func Extreme(text []byte) bool {
	for end := 0; end < len(text); end++ {
		start := end
		for end < len(text) && '0' <= text[end] && text[end] <= '9' {
			end++
		}
		if end-start > 50 || end-start > 3 && endsInE(text[:start]) && (end == len(text) || !continuesWord(text[end])) {
			return true
		}
	}
	return false
}

func endsInE(text []byte) bool {
	text = bytes.TrimRight(text, "+-")
	return bytes.HasSuffix(text, []byte("e")) || bytes.HasSuffix(text, []byte("E"))
}

// continuesWord tells the digits in a UID or a digest from an exponent.
func continuesWord(b byte) bool { return b == '-' || 'a' <= b && b <= 'z' }

// CheckQuantities refuses JSON that has an [Extreme] number where obj's type has a quantity.
// The JSON must not nest deeper than MaxDepth.
func CheckQuantities(data []byte, obj any) error {
	if !Extreme(data) {
		return nil
	}
	tokens := json.NewDecoder(bytes.NewReader(data))
	tokens.UseNumber()
	if err := checkValue(tokens, element(reflect.TypeOf(obj))); errors.Is(err, ErrExtreme) {
		return err
	}
	return nil // the decoder has better words for malformed JSON
}

// checkValue reads one value, of type t if that is not nil.
func checkValue(tokens *json.Decoder, t reflect.Type) error {
	token, err := tokens.Token()
	if number, ok := token.(json.Number); ok {
		token = string(number)
	}
	if text, ok := token.(string); ok && t == quantity && Extreme([]byte(text)) {
		return ErrExtreme
	}
	if _, nests := token.(json.Delim); !nests {
		return err
	}
	for tokens.More() {
		inner := t
		if token == json.Delim('{') {
			key, err := tokens.Token()
			if err != nil {
				return err
			}
			name, _ := key.(string)
			inner = member(t, name)
		}
		if err := checkValue(tokens, inner); err != nil {
			return err
		}
	}
	_, err = tokens.Token()
	return err
}

func member(t reflect.Type, name string) reflect.Type {
	switch {
	case t == nil:
		return nil
	case t.Kind() == reflect.Map:
		return element(t.Elem())
	}
	fields := layoutOf(t).byName
	if field, ok := fields[name]; ok {
		return element(field)
	}
	for other, field := range fields {
		if strings.EqualFold(other, name) { // as encoding/json matches them
			return element(field)
		}
	}
	return nil
}
