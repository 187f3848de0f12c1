package ops

import (
	"fmt"
	"testing"

	appsv1 "k8s.io/api/apps/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// FuzzRefusal checks that whatever a refusal of pods says, its explanation has a remedy and is not much longer.
func FuzzRefusal(f *testing.F) {
	const quota = "exceeded quota: q, requested: cpu=%s, used: cpu=1, limited: cpu=1"
	for _, message := range []string{fmt.Sprintf(quota, "2"), fmt.Sprintf(quota, "1e99999"), `pods "a" is forbidden: must specify cpu`} {
		f.Add(message)
	}
	f.Fuzz(func(t *testing.T, message string) {
		s := &state{workload: &workload{Kind: "Deployment"}}
		s.Status.Conditions = []condition{{Type: "ReplicaFailure", Message: message}}
		if o := s.refusal(); o != nil && (o.Remedy == "" || len(o.Cause) > 500*len(message)+100) {
			t.Errorf("%q has a cause of %d bytes, and the remedy %q", message, len(o.Cause), o.Remedy)
		}
	})
}

func TestARevisionWithAnExtremeQuantityIsLeftOut(t *testing.T) {
	s := &state{workload: &workload{Kind: "DaemonSet"}, ref: ref{kind: builtin("apps", "DaemonSet")}}
	var stored []*appsv1.ControllerRevision
	for i, cpu := range []string{"1", "1e-9999"} {
		r := &appsv1.ControllerRevision{Revision: int64(i + 1)}
		r.OwnerReferences = []metav1.OwnerReference{{Controller: new(true)}}
		r.Data.Raw = fmt.Appendf(nil, `{"spec":{"template":{"spec":{"overhead":{"cpu":%q}}}}}`, cpu)
		stored = append(stored, r)
	}
	s.readRevisions(nil, stored)
	if len(s.revisions) != 1 || s.revisions[0].number != 1 {
		t.Errorf("got %d revisions, want only the first", len(s.revisions))
	}
}
