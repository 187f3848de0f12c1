package ops

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
)

func (c condition) String() string {
	return strings.TrimSuffix(fmt.Sprintf("%s is %s: %s", c.Type, c.Status, cmp.Or(c.Message, c.Reason)), ": ")
}

// judgeByConditions answers for a kind of which nothing is known but the conventions for a status.
func judgeByConditions(r ref, obj *object) (summary string, o *Obstacle) {
	observed, _, _ := unstructured.NestedInt64(obj.Object, "status", "observedGeneration") // 0 if it does not say
	outdated := func(generation int64) bool { return 0 < generation && generation < obj.GetGeneration() }
	stale := outdated(observed)

	describe := "read its status and events: kubectl describe " + r.String()
	var met, others []string
	for _, c := range as[anyObject](obj).Status.Conditions {
		text := c.String()
		switch {
		case !slices.Contains([]string{"Ready", "Available", "Established"}, c.Type):
			others = append(others, text)
		case c.Status != "True":
			return "", &Obstacle{Reason: "Condition", Cause: text, Remedy: describe}
		default:
			met = append(met, c.Type+" is True")
			stale = stale || outdated(c.ObservedGeneration)
		}
	}
	switch {
	case len(met) == 0:
		return "", &Obstacle{
			Reason: unknown, Cause: "it has no Ready, Available or Established condition", Details: others[:min(len(others), maxListed)],
			Remedy: describe,
		}
	case stale:
		return "", &Obstacle{
			Reason: "NoController",
			Cause:  "its status is from before the latest change",
			Remedy: "if this lasts, check that its controller runs",
		}
	}
	return strings.Join(met, ", "), nil
}

// anyObject holds what objects of every kind have: a kind, metadata and conditions.
type anyObject struct {
	Kind              string `json:"kind"`
	metav1.ObjectMeta `json:"metadata"`
	Status            struct {
		Conditions []condition `json:"conditions"`
	} `json:"status"`
}

func (s *anyObject) String() string { return strings.ToLower(s.Kind) + "/" + s.Name }

func (s *anyObject) isTrue(conditionType string) bool {
	return slices.ContainsFunc(s.Status.Conditions, func(c condition) bool { return c.Type == conditionType && c.Status == "True" })
}
