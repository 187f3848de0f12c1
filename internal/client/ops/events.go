package ops

import (
	"cmp"
	"context"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
)

// warningAbout returns the latest warning about an object that passes a test, or "".
func (s *state) warningAbout(uid types.UID, wanted func(*corev1.Event) bool) string {
	var latest *corev1.Event
	at := func(e *corev1.Event) int64 { return cmp.Or(e.LastTimestamp.Time, e.EventTime.Time).Unix() }
	for _, e := range s.events {
		if e.InvolvedObject.UID == uid && wanted(e) && (latest == nil || at(e) >= at(latest)) {
			latest = e
		}
	}
	if latest == nil {
		return ""
	}
	return latest.Message
}

// warningOf returns the latest warning about a pod that has one of some reasons, or "".
func (s *state) warningOf(pod *corev1.Pod, reasons ...string) string {
	return s.warningAbout(pod.UID, func(e *corev1.Event) bool { return slices.Contains(reasons, e.Reason) })
}

// warningOfContainer returns the latest warning about a container that begins in a certain way, or "".
func (s *state) warningOfContainer(pod *corev1.Pod, container, prefix string) string {
	return s.warningAbout(pod.UID, func(e *corev1.Event) bool {
		return strings.HasSuffix(e.InvolvedObject.FieldPath, "{"+container+"}") && strings.HasPrefix(e.Message, prefix)
	})
}

// eventsAbout returns those of an object's events that the user may see.
func (c *Client) eventsAbout(ctx context.Context, meta *metav1.ObjectMeta) []corev1.Event {
	events, err := c.core.Events(meta.Namespace).List(ctx, metav1.ListOptions{FieldSelector: "involvedObject.uid=" + string(meta.UID)})
	if err != nil {
		return nil
	}
	return events.Items
}

// latestEvent returns the last of those that has one of some reasons, or nil.
func (c *Client) latestEvent(ctx context.Context, meta *metav1.ObjectMeta, reasons ...string) (latest *corev1.Event) {
	for _, e := range c.eventsAbout(ctx, meta) {
		if slices.Contains(reasons, e.Reason) && (latest == nil || !e.LastTimestamp.Before(&latest.LastTimestamp)) {
			latest = &e
		}
	}
	return latest
}
