package agent

import (
	"strings"
	"testing"
)

func TestExpand(t *testing.T) {
	env := (&variables{values: map[string]string{"A": "1", "B": "$(A)", "EMPTY": ""}}).get
	for text, want := range map[string]string{
		"$(A)-$(A)": "1-1", "$(B)": "$(A)", "x$(EMPTY)y": "xy", "$(C)": "$(C)", "$()": "$()", "$$(A)": "$(A)", "$$$(A)": "$1",
		"$$": "$", "$": "$", "a$b": "a$b", "$(A": "$(A", "$($$": "$($", "$(A$(A))": "$(A$(A))", "${A}": "${A}",
	} {
		if got := expand(text, env); got != want {
			t.Errorf("expand(%q) = %q, want %q", text, got, want)
		}
	}
}

// Doubling each dollar sign protects any text.
func FuzzExpand(f *testing.F) {
	f.Add("$(A) $$ $( $")
	f.Fuzz(func(t *testing.T, text string) {
		env := (&variables{values: map[string]string{"A": "1"}}).get
		expand(text, env)
		if got := expand(strings.ReplaceAll(text, "$", "$$"), env); got != text {
			t.Errorf("%q came back as %q", text, got)
		}
	})
}
