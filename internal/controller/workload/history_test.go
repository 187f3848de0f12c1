package workload

import (
	"bytes"
	"testing"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/runtime"
)

func templateIn(data []byte) *corev1.PodTemplateSpec {
	return TemplateOf(&appsv1.ControllerRevision{Data: runtime.RawExtension{Raw: data}})
}

func withOverhead(cpu string) []byte {
	return []byte(`{"spec":{"template":{"spec":{"overhead":{"cpu":"` + cpu + `"}}}}}`)
}

func TestARevisionWithAnExtremeQuantityIsNotRead(t *testing.T) {
	if templateIn(withOverhead("1e3")) == nil || templateIn(withOverhead("1e9999")) != nil {
		t.Error("want 1e3 read, and 1e9999 not")
	}
}

// FuzzTemplateOf checks that a template that was read from a revision is found again in a revision of its own.
func FuzzTemplateOf(f *testing.F) {
	f.Add(withOverhead("1500m"))
	f.Add(withOverhead("1e-999999999"))
	f.Add([]byte(`{"spec":{"template":{"$patch":"replace","metadata":{"labels":{"a":"b"}},"spec":{"containers":[{"name":"a"}]}}}}`))
	f.Fuzz(func(t *testing.T, data []byte) {
		template := templateIn(data)
		if template == nil {
			return
		}
		patch := patchFor(template)
		if again := templateIn(patch); again == nil || !bytes.Equal(patchFor(again), patch) {
			t.Errorf("%s is read as %v", patch, again)
		}
	})
}
