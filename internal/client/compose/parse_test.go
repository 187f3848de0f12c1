package compose

import (
	"fmt"
	"strings"
	"testing"

	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/wherry-k8s/wherry/internal/client/manifest"
)

// FuzzNames checks that whatever a service, a volume or a file is called, Kubernetes takes the name that is made of it.
func FuzzNames(f *testing.F) {
	f.Add("web_App", "conf/a b")
	f.Add("__", "..")
	f.Add(strings.Repeat("a-", 40), strings.Repeat("é", 300))
	f.Fuzz(func(t *testing.T, one, other string) {
		if faults := validation.IsDNS1123Label(label(one)); faults != nil {
			t.Errorf("%q became %q: %v", one, label(one), faults)
		}
		keys := bundle{one: {}, other: {}}.keys()
		if !isKey(keys[one]) || !isKey(keys[other]) || one != other && keys[one] == keys[other] {
			t.Errorf("the files have the keys %q", keys)
		}
	})
}

// FuzzPosition checks that a message names a line that its file has, whatever aliases and merges lead there.
func FuzzPosition(f *testing.F) {
	f.Add("x: &x {ports: [80]}\nservices:\n  web: {<<: [*x]}\n", "services.web.ports.80")
	f.Add("services: &s {<<: *s, web: *s}\n", "services.web.web.db")
	f.Fuzz(func(t *testing.T, data, field string) {
		text, documents, _ := manifest.Documents("f", []byte(data))
		position := sources{{"f", text, documents}}.position(strings.Split(field, "."))
		lines := 1
		for _, end := range []string{"\n", "\u0085", "\u2028", "\u2029"} { // as YAML counts them
			lines += strings.Count(text, end)
		}
		var line int
		if _, err := fmt.Sscanf(position, "f:%d", &line); position != "f" && (err != nil || line < 1 || line > lines) {
			t.Errorf("%s of %q is at %s", field, data, position)
		}
	})
}
