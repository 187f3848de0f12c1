package node

import (
	"fmt"
	"hash/fnv"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// A pod may have a burst of warnings, and then one in each interval.
const (
	warningBurst    = 25
	warningInterval = 5 * time.Minute
	maxEventMessage = 1024
)

// allowance is the time by which the warnings so far will have been paid for.
type allowance struct{ paid time.Time }

func (a *allowance) spend(now time.Time) bool {
	if a.paid.Before(now) {
		a.paid = now
	}
	if a.paid.Sub(now) >= warningBurst*warningInterval {
		return false
	}
	a.paid = a.paid.Add(warningInterval)
	return true
}

// event records something about the pod, or about c if that is not nil.
// Simulated pods report only their warnings.
func (r *round) event(c *container, kind, reason, message string) {
	if r.gone || kind == corev1.EventTypeNormal && r.machine == nil || kind == corev1.EventTypeWarning && !r.events.spend(r.now) {
		return
	}
	pod, node := r.pod, r.pod.Spec.NodeName
	about := corev1.ObjectReference{
		APIVersion: "v1", Kind: "Pod", Namespace: pod.Namespace, Name: pod.Name, UID: pod.UID, ResourceVersion: pod.ResourceVersion,
	}
	if c != nil {
		about.FieldPath = c.fieldPath()
	}
	message = strings.ToValidUTF8(message[:min(len(message), maxEventMessage)], "")
	identity := fnv.New64a()
	_, _ = fmt.Fprintln(identity, pod.UID, about.FieldPath, reason, message)
	prefix := strings.TrimRight(pod.Name[:min(len(pod.Name), 230)], ".-")
	r.client.RecordEvent(r.ctx, &corev1.Event{
		ObjectMeta:     metav1.ObjectMeta{Namespace: pod.Namespace, Name: fmt.Sprintf("%s.%016x", prefix, identity.Sum64())},
		InvolvedObject: about, Type: kind, Reason: reason, Message: message,
		Source:         corev1.EventSource{Component: "kubelet", Host: node},
		FirstTimestamp: stamp(r.now), LastTimestamp: stamp(r.now), Count: 1,
		ReportingController: "kubelet", ReportingInstance: node,
	})
}
