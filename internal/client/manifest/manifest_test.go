package manifest

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"golang.org/x/text/encoding/unicode"
)

const (
	settings = `apiVersion: v1
kind: ConfigMap
metadata:
  name: settings
  labels: {app: web}
data:
  day: 2024-01-02
  on: "😀/é"
  text: |
    one
    two
`
	service = `apiVersion: v1
kind: Service
metadata:
  name: web
spec:
  publishNotReadyAddresses: yes
  selector: {app: web}
  ports:
  - port: 80
`
	clean = settings + "---\n" + service

	settingsJSON = `{"apiVersion":"v1","data":{"day":"2024-01-02","on":"😀/é","text":"one\ntwo\n"},` +
		`"kind":"ConfigMap","metadata":{"labels":{"app":"web"},"name":"settings"}}`
	serviceJSON = `{"apiVersion":"v1","kind":"Service","metadata":{"name":"web"},` +
		`"spec":{"ports":[{"port":80}],"publishNotReadyAddresses":true,"selector":{"app":"web"}}}`
)

func savedForms() map[string]string {
	wide := func(order unicode.Endianness, mark unicode.BOMPolicy) string {
		text, _ := unicode.UTF16(order, mark).NewEncoder().String(strings.ReplaceAll(clean, "\n", "\r\n"))
		return text
	}
	item := func(text string) string {
		return "- " + strings.ReplaceAll(strings.TrimSpace(text), "\n", "\n  ") + "\n"
	}
	untyped := service[strings.Index(service, "metadata"):]
	anchored := strings.Replace(clean, "labels: {", "labels: &app {", 1)
	return map[string]string{
		"clean":             clean,
		"empty documents":   "---\n# nothing\n---\n" + settings + "--- # next\n\n---\n" + service + "...\n---\n",
		"CRLF":              strings.ReplaceAll(clean, "\n", "\r\n"),
		"byte-order marks":  "\ufeff" + settings + "\ufeff---\n\ufeff" + service,
		"UTF-16":            wide(unicode.LittleEndian, unicode.UseBOM),
		"UTF-16 big-endian": wide(unicode.BigEndian, unicode.UseBOM),
		"UTF-16 unmarked":   wide(unicode.LittleEndian, unicode.IgnoreBOM),
		"List":              "apiVersion: v1\nkind: List\nitems:\n" + item(settings) + item(service),
		"typed List":        settings + "---\napiVersion: v1\nkind: ServiceList\nitems:\n" + item(untyped),
		"anchors":           strings.Replace(anchored, "selector: {app: web}", "selector: {<<: *app}", 1),
		"nulls":             strings.Replace(clean, "  name: web\n", "  name: web\n  creationTimestamp: null\n  annotations:\n", 1),
		"JSON stream":       strings.Replace(settingsJSON, "😀/", `\ud83d\ude00\/`, 1) + "\n\t" + serviceJSON,
		"JSON array":        "[" + settingsJSON + "," + serviceJSON + "]",
		"JSON documents":    settingsJSON + "\n---\n" + serviceJSON,
		"flow style":        strings.Replace(settingsJSON, `"apiVersion":"v1"`, "apiVersion: v1", 1) + " # comment\n---\n" + service,
	}
}

func TestSavedFormsReadAlike(t *testing.T) {
	for name, text := range savedForms() {
		objects, err := Parse(name, []byte(text))
		if err != nil {
			t.Error(err)
			continue
		}
		var got []string
		for _, obj := range objects {
			data, _ := json.Marshal(obj.Object)
			got = append(got, string(data))
		}
		if diff := cmp.Diff([]string{settingsJSON, serviceJSON}, got); diff != "" {
			t.Errorf("%s: %s", name, diff)
		}
	}
}

func TestMistakes(t *testing.T) {
	const pod = "apiVersion: v1\nkind: Pod\nmetadata: {name: p}\nspec:\n  containers:\n  - name: c\n"
	const secret = "apiVersion: v1\nkind: Secret\nmetadata: {name: s}\n"
	bomb := "apiVersion: example.com/v1\nkind: Bomb\nmetadata: {name: b}\na0: &a0 [x]\n"
	for i := range 12 {
		bomb += fmt.Sprintf("a%d: &a%[1]d [%s]\n", i+1, strings.Repeat(fmt.Sprintf("*a%d,", i), 9))
	}
	for text, want := range map[string]string{
		pod + "    imagepullpolicy: Never\n": `f:7: spec.containers[0].imagepullpolicy: unknown field: ` +
			`did you mean "imagePullPolicy"?`,
		pod + "    resources: {limits: {cpu: '1e-9999'}}\n": `f:7: spec.containers[0].resources.limits.cpu: a quantity may have at most`,
		pod + "    resources: {limits: {memory: 1GB}}\n":    `f:7: spec.containers[0].resources.limits.memory: "1GB" is not a quantity`,
		pod + "    env: [{name: A, value: no}]\n": `f:7: spec.containers[0].env[0].value: must be text, but reads as true or false: ` +
			`quote it, as "no"`,

		pod + "  image: app\n":                                      "f:7: spec.image: unknown field: it belongs under spec.containers",
		pod + "    args: [1.10]\n":                                  `quote it, as "1.10"`,
		pod + "    command: sleep 1\n":                              "f:7: spec.containers[0].command: must be a list",
		pod + "    env:\n      A: b\n":                              "f:8: spec.containers[0].env: must be a list",
		pod + "    ports: [{containerPort: '80'}]\n":                `must be a whole number, not the text "80": write it without quotes`,
		pod + "    ports: [{containerPort: 4294967376}]\n":          "is out of range",
		pod + "    name: d\n":                                       "f:7: spec.containers[0].name: already given on line 6",
		pod + "\timage: app\n":                                      "f:7: a tab in the indentation",
		pod + "    image: app\n   tty: true\n":                      "f:8: did not find expected key",
		pod + "    image: \"app\n    tty: true\n":                   "f:7: a quote is not closed",
		pod + "    image: {{ .Values.image }}\n":                    "f:7: spec.containers[0].image: ",
		pod + "    image: caf\xe9\n":                                "f:7: not UTF-8",
		"```yaml\n" + pod + "```\n":                                 "f:1: a Markdown fence",
		"// web\n{\n\"kind\": \"Pod\"}":                             "f:1: neither JSON nor YAML has this kind of comment",
		"apiVersion:\u00a0v1\nkind: Pod\n":                          "f:1: a no-break space",
		pod + "    securityContext:\n      privileged:\u00a0true\n": "f:8: spec.containers[0].securityContext: a no-break space",
		pod + pod:                     "f:7: apiVersion: already given on line 1: remove one, or put --- between two objects",
		"apiVersion: v1\nKind: Pod\n": `f:2: Kind: unknown field: did you mean "kind"?`,
		"apiVersion: v1\nkind: Pod\n": "f:1: metadata.name: missing",
		"Some words\n":                "f:1: this is text, not an object",
		"{\"apiVersion\": \"v1\", \"kind\": \"Pod\",\n\"spek\": {}}": `f:2: spek: unknown field: did you mean "spec"?`,
		secret + "stringData: {a: 271828}\n":                         "f:4: stringData.a: must be text",
		secret + "stringData: {a: *271828}\n":                        "f:4: * refers to an anchor",
		secret + "stringData:\n  a: !271828\n":                       "f:5: stringData.a: ! starts a tag",
		secret + "stringData:\n  a: &271828\n":                       "f:5: stringData.a: & starts an anchor",
		secret + "data: {a: x271828!}\n":                             "f:4: data.a: is not base64",
		secret + "immutable: x271828\n":                              "f:4: immutable: must be true or false",
		secret + "data: &loop {<<: *loop}\n":                         "with aliases expanded",
		bomb:                                                         "with aliases expanded",
	} {
		_, err := Parse("f", []byte(text))
		if err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "271828") {
			t.Errorf("%s\ngot  %v\nwant %s", text, err, want)
		}
	}
}

func TestFolders(t *testing.T) {
	dir := t.TempDir()
	for name, text := range map[string]string{
		"a.YAML": service, "sub/b.json": settingsJSON, "._a.yaml": "\x00\x05", ".git/c.yml": "[", "notes.txt": "[",
	} {
		path := filepath.Join(dir, name)
		if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
			t.Fatal(err)
		}
		if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	objects, err := Read(nil, dir)
	if err != nil || len(objects) != 2 {
		t.Fatalf("got %v, %v", objects, err)
	}
	Sort(objects)
	for field, line := range map[string]int{"spec.ports[0].port": 9, "spec.ports[0].name": 9, "spec.selector[app]": 7, "status": 1} {
		if got, want := objects[1].Position(field), fmt.Sprint(filepath.Join(dir, "a.YAML"), ":", line); got != want {
			t.Errorf("%s is at %s, want %s", field, got, want)
		}
	}
}

// FuzzParse checks that what is accepted is JSON, and reads the same again.
func FuzzParse(f *testing.F) {
	for _, text := range savedForms() {
		f.Add([]byte(text))
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		objects, _ := Parse("f", data)
		for _, obj := range objects {
			obj.Position("spec.ports[0].port")
			first, err := json.Marshal(obj.DeepCopy().Object)
			if err != nil {
				t.Fatal(err)
			}
			again, err := Parse("again", first)
			if err != nil || len(again) != 1 {
				t.Fatalf("%s: %v", first, err)
			}
			if second, _ := json.Marshal(again[0].Object); string(first) != string(second) {
				t.Fatalf("%s became %s", first, second)
			}
		}
	})
}
