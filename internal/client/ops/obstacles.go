package ops

import (
	"cmp"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/wherry-k8s/wherry/internal/base/weight"
	"github.com/wherry-k8s/wherry/internal/objects"
)

// An Obstacle is what keeps an object from being ready.
type Obstacle struct {
	// Reason is one word for the kind of obstacle, for programs.
	Reason  string   `json:"reason"`
	Cause   string   `json:"cause"`
	Details []string `json:"details,omitempty"`
	Remedy  string   `json:"remedy,omitempty"`

	pod       *corev1.Pod
	container *corev1.ContainerStatus
	// fatal makes a rollout fail at once. Any other obstacle must be all that is
	// left to wait for, and then outlast its patience or crash again.
	fatal bool
	// patience is how long a rollout waits for the obstacle to clear. With 0 it waits until its timeout.
	patience time.Duration
	crashes  int32
	showLog  bool // the container's log belongs in the details, although it may not have crashed
}

// These are the reasons that other code acts on.
const (
	crashing      = "Crashing"
	unschedulable = "Unschedulable"
	starting      = "Starting"
	unknown       = "Unknown" // there is no telling whether the object is ready
)

const (
	// refusalPatience lets a quota's usage catch up with pods that are gone.
	refusalPatience = 3 * time.Second
	// absencePatience lets an operator make a Secret, or an image registry come back.
	absencePatience = 30 * time.Second
)

// known reports whether something is known to be in the way, as opposed to nothing, or no telling.
func (o *Obstacle) known() bool { return o != nil && o.Reason != unknown }

// Lines returns the obstacle as it is printed.
func (o *Obstacle) Lines() []string {
	lines := []string{"  cause: " + o.Cause}
	for _, detail := range o.Details {
		lines = append(lines, "    "+detail)
	}
	if o.Remedy != "" {
		lines = append(lines, "  remedy: "+o.Remedy)
	}
	return lines
}

// obstacle returns the most telling thing in the way of the current revision, or nil.
func (s *state) obstacle() *Obstacle {
	if !s.observed() || s.done() {
		return nil
	}
	var found []*Obstacle
	if s.current != nil {
		for _, pod := range s.current.pods {
			// The failed pods of a set have been replaced, and tell nothing of the present.
			if pod.DeletionTimestamp == nil && (!objects.PodFinished(pod) || !s.ref.kind.keepsPods()) {
				found = append(found, s.podObstacle(pod))
			}
		}
	}
	found = slices.DeleteFunc(append(found, s.refusal()), func(o *Obstacle) bool { return o == nil })
	if len(found) == 0 {
		return nil
	}
	return slices.MinFunc(found, func(a, b *Obstacle) int { return cmp.Or(a.rank()-b.rank(), int(b.crashes-a.crashes)) })
}

// rank is lower for an obstacle that tells more.
func (o *Obstacle) rank() int {
	switch {
	case o.fatal:
		return 0
	case o.crashes > 0:
		return 1
	case o.pod == nil: // a refusal
		return 3
	case o.Reason != starting:
		return 2
	}
	return 4
}

// refusal explains why the controller may not create pods.
func (s *state) refusal() *Obstacle {
	message := s.condition("ReplicaFailure").Message
	if s.condition("ReplicaFailure").Reason == "FailedUpdate" {
		return controllerRefused(message)
	}
	if progress := s.condition("Progressing"); progress.Reason == "ReplicaSetCreateError" {
		message = progress.Message
	}
	if s.Kind != "Deployment" && message == "" && s.lacksPods() { // these kinds have no condition for it
		message = s.warningAbout(s.UID, func(e *corev1.Event) bool { return e.Reason == "FailedCreate" })
	}
	if message == "" {
		return nil
	}
	exceeded := regexp.MustCompile(`exceeded quota: ([^,]+), requested: (\S+), used: (\S+), limited: (\S+)`)
	if m := exceeded.FindStringSubmatch(message); m != nil {
		return s.quotaObstacle(m[1], amounts(m[2]), amounts(m[3]), amounts(m[4]))
	}
	if _, why, ok := strings.Cut(message, " is forbidden: "); ok {
		message = why // without the name of the pod, which changes at each try
	}
	o := &Obstacle{
		Reason:   "Refused",
		Cause:    "the cluster refuses its pods: " + message,
		Remedy:   "change the pod template, or the policy that refuses it",
		patience: absencePatience,
	}
	switch {
	case strings.Contains(message, "must specify"):
		o.Reason, o.Remedy, o.patience = "Quota", "give every container those resources, or add a LimitRange with defaults", refusalPatience
	case strings.Contains(message, "not found"):
		o.Remedy = "create what is missing, or correct its name"
	}
	return o
}

func (s *state) lacksPods() bool {
	var have int32
	for _, r := range s.revisions {
		n := r.tally()
		have += n.ready + n.starting + n.draining
	}
	return have < s.desired()
}

// amounts reads a list such as pods=1,requests.cpu=100m.
func amounts(text string) corev1.ResourceList {
	list := corev1.ResourceList{}
	for pair := range strings.SplitSeq(text, ",") {
		name, amount, _ := strings.Cut(pair, "=")
		if !weight.Extreme([]byte(amount)) { // Whoever can write an event chooses the text.
			list[corev1.ResourceName(name)], _ = resource.ParseQuantity(amount) // 0 if unreadable
		}
	}
	return list
}

// quotaObstacle returns nil if there is room by now, and the controller has yet to try again.
func (s *state) quotaObstacle(name string, requested, used, limit corev1.ResourceList) *Obstacle {
	if i := slices.IndexFunc(s.quotas, func(q *corev1.ResourceQuota) bool { return q.Name == name }); i >= 0 {
		used, limit = s.quotas[i].Status.Used, s.quotas[i].Spec.Hard
	}
	var short []string
	for _, what := range slices.Sorted(maps.Keys(requested)) {
		need, have := requested[what], used[what]
		most, limited := limit[what]
		lack := need.DeepCopy()
		lack.Add(have)
		lack.Sub(most)
		if limited && lack.Sign() > 0 {
			short = append(short, fmt.Sprintf("%s is short by %s (needs %s, %s of %s used)", what, &lack, &need, &have, &most))
		}
	}
	if len(short) == 0 {
		return nil
	}
	o := &Obstacle{
		Reason: "Quota", Cause: fmt.Sprintf("quota %s has no room: %s", name, strings.Join(short, "; ")),
		Remedy: "raise the quota, or ask for less", patience: refusalPatience,
	}
	if s.Kind == "Deployment" && s.Status.Replicas > s.Status.Updated {
		o.Remedy += "; or replace pods without a surge, with maxSurge: 0 and maxUnavailable: 1"
	}
	return o
}
