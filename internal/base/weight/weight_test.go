package weight

import (
	"encoding/json"
	"errors"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/yaml"
)

func TestTheMeasuresOfJSON(t *testing.T) {
	got := JSON([]byte(`{"key":[null,{},"a,b]"],"k":null}`))
	if want := (Weight{Depth: 3, Values: 7, Nested: 32 + 15 + 1, Paths: 4 * 4}); got != want {
		t.Errorf("got %+v, want %+v", got, want)
	}
}

// count returns how many items and members a decoded document has.
func count(value any) (n int64) {
	switch value := value.(type) {
	case map[string]any:
		for _, child := range value {
			n += 1 + count(child)
		}
	case []any:
		for _, child := range value {
			n += 1 + count(child)
		}
	}
	return n
}

// FuzzValues checks that no document has more values than it is measured to. In YAML
// one mark can start both an item and its only member, as in "[a: b]".
func FuzzValues(f *testing.F) {
	for _, text := range []string{`{"a":[[],{},"\",",null]}`, "- - a\n-\n- b: c\n  ? d\n", "{a, b, c: [d: e]}", "-\u2028-\u2028-", "]],"} {
		f.Add([]byte(text))
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		var value any
		if w := JSON(data); json.Unmarshal(data, &value) == nil && w.Depth <= MaxDepth && w.Values < count(value) {
			t.Errorf("as JSON, %q has %d values, and measures %d", data, count(value), w.Values)
		}
		value = nil
		if w := YAML(data); !w.Expands && yaml.Unmarshal(data, &value) == nil && 2*w.Values < count(value) {
			t.Errorf("as YAML, %q has %d values, and measures %d", data, count(value), w.Values)
		}
	})
}

// FuzzProtobuf checks that a pod has no more containers than its encoding is measured to have values.
func FuzzProtobuf(f *testing.F) {
	data, _ := (&corev1.Pod{Spec: corev1.PodSpec{Containers: make([]corev1.Container, 3)}}).Marshal()
	f.Add(data)
	f.Fuzz(func(t *testing.T, data []byte) {
		var pod corev1.Pod
		if w, err := Protobuf(data, &pod); err == nil && pod.Unmarshal(data) == nil && w.Values < int64(len(pod.Spec.Containers)) {
			t.Errorf("%q has %d containers, and measures %d", data, len(pod.Spec.Containers), w.Values)
		}
	})
}

func TestProtobufCountsJSONInsideItButNotText(t *testing.T) {
	data, _ := (&corev1.Secret{
		ObjectMeta: metav1.ObjectMeta{ManagedFields: []metav1.ManagedFieldsEntry{{FieldsV1: metav1.NewFieldsV1(`[1,2,3]`)}}},
		Data:       map[string][]byte{"k": []byte(strings.Repeat("\n\x00", 1000))},
	}).Marshal()
	if w, err := Protobuf(data, &corev1.Secret{}); err != nil || w.Values != 7 {
		t.Errorf("got %+v, %v, want an entry twice, its set, three items and a key", w, err)
	}
}

func TestOnlyAQuantityIsRefusedForAnExtremeNumber(t *testing.T) {
	for document, refused := range map[string]bool{
		`{"spec":{"overhead":{"cpu":"1e-999999999"}}}`:                       true,
		`{"spec":{"overhead":{"cpu":1E+1000,"cpu":1}}}`:                      true,
		`{"spec":{"overhead":{"cpu":"` + strings.Repeat("9", 51) + `Ki"}}}`:  true,
		`{"spec":{"volumes":[{},{"emptyDir":{"sizeLimit":" 1e1000 "}}]}}`:    true,
		`{"Spec":{"OVERHEAD":{"cpu":"1e1000"}}}`:                             true,
		`{"spec":{"overhead":{"cpu":"1e999"}}}`:                              false,
		`{"metadata":{"labels":{"commit":"1e23456"}},"unknown":["1e1000"]}`:  false,
		`{"spec":{"overhead":{"1e1000":"1"},"volumes":[{"name":"1e1000"}]}}`: false,
	} {
		if err := CheckQuantities([]byte(document), &corev1.Pod{}); (err != nil) != refused {
			t.Errorf("%s: %v", document, err)
		}
	}
	data, _ := (&corev1.PodSpec{Overhead: corev1.ResourceList{"cpu": resource.MustParse("1e3000")}}).Marshal()
	if _, err := Protobuf(data, &corev1.PodSpec{}); !errors.Is(err, ErrExtreme) {
		t.Errorf("in protobuf: %v", err)
	}
}

// FuzzExtreme checks that a quantity which is let through can be written out in full.
func FuzzExtreme(f *testing.F) {
	for _, text := range []string{"1e999", "-1.5E-999", "1e1000", "1e1000a", "1e+01000", strings.Repeat("9", 50) + "Ei"} {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		if Extreme([]byte(text)) {
			return
		}
		if q, err := resource.ParseQuantity(text); err == nil && len(q.AsDec().String()) > 1200 {
			t.Errorf("%q has %d digits", text, len(q.AsDec().String()))
		}
	})
}
