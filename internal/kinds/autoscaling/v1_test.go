package autoscaling

import (
	"testing"

	autoscalingv1 "k8s.io/api/autoscaling/v1"

	"github.com/wherry-k8s/wherry/internal/kinds/check"
	"github.com/wherry-k8s/wherry/internal/names"
)

func TestNoSpellingHidesAnExtremeQuantity(t *testing.T) {
	for text, read := range map[string]bool{
		`{"behavior":{"scaleUp":{"tolerance":"1e3"}}}`:    true,
		`{"behavior":{"scaleUp":{"tolerance":"1e9999"}}}`: false,
		`{"Behavior":{"scaleUp":{"tolerance":"1e9999"}}}`: false,
	} {
		h := &autoscalingv1.HorizontalPodAutoscaler{}
		h.Annotations = map[string]string{names.AutoscalingV2: text}
		if got := toV2(h).Spec.Behavior != nil; got != read {
			t.Errorf("%s is read: %t", text, got)
		}
	}
}

// FuzzRemainder checks that a valid autoscaler, whatever its annotation held, loses no metric or behavior on a round trip
// through version 1.
func FuzzRemainder(f *testing.F) {
	f.Add(`{"behavior":{"scaleUp":{"tolerance":"1e-999999999"}}}`, int32(0))
	f.Add(`{"metrics":[{"type":"Pods","pods":{"metric":{"name":"a"},"target":{"type":"AverageValue","averageValue":"5"}}}]}`, int32(50))
	f.Add(`{"behavior":{"scaleDown":{"selectPolicy":"Min"}}}`, int32(80))
	f.Fuzz(func(t *testing.T, text string, percent int32) {
		written := &autoscalingv1.HorizontalPodAutoscaler{Spec: autoscalingv1.HorizontalPodAutoscalerSpec{
			ScaleTargetRef: autoscalingv1.CrossVersionObjectReference{APIVersion: "apps/v1", Kind: "Deployment", Name: "a"}, MaxReplicas: 2,
		}}
		written.Annotations = map[string]string{names.AutoscalingV2: text}
		if percent != 0 {
			written.Spec.TargetCPUUtilizationPercentage = &percent
		}
		stored := toV2(written)
		setDefaults(stored)
		if check.Object(validate)(stored) != nil {
			return
		}
		read, err := toV1(stored)
		if err != nil {
			t.Fatal(err)
		}
		again := toV2(read)
		same := len(again.Spec.Metrics) == len(stored.Spec.Metrics) && check.Equal(again.Spec.Behavior, stored.Spec.Behavior)
		if !same || len(again.Annotations) > 0 {
			t.Errorf("%v became %v", stored, again)
		}
	})
}
