package testcluster

import (
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/wherry-k8s/wherry/internal/node/simulated"
)

func behaviourOf(text string) (simulated.Behaviour, error) {
	rule, err := ParseImages([]string{"app:1=" + text})
	if err != nil {
		return simulated.Behaviour{}, err
	}
	job := &corev1.Pod{Spec: corev1.PodSpec{RestartPolicy: corev1.RestartPolicyNever, Containers: []corev1.Container{{Image: "app:1"}}}}
	return rule(job, &job.Spec.Containers[0]), nil
}

func TestBehavioursAreRead(t *testing.T) {
	for text, want := range map[string]simulated.Behaviour{
		"run":                        {},
		"exit:3:1m":                  {Exit: true, ExitCode: 3, After: time.Minute},
		"stop-after:5s,stay-unready": {Unready: true, StopAfter: 5 * time.Second},
		"ready-after:2s":             {Exit: true, ReadyAfter: 2 * time.Second},
	} {
		if got, err := behaviourOf(text); got != want || err != nil {
			t.Errorf("%s: got %+v, %v", text, got, err)
		}
	}
	for _, text := range []string{"", "crash", "run,fail-to-pull", "exit", "exit:256", "exit:1:soon", "ready-after:-1s", "run:1", "run,"} {
		if _, err := behaviourOf(text); err == nil {
			t.Errorf("%q is accepted", text)
		}
	}
}

func FuzzBehaviours(f *testing.F) {
	f.Add("exit:3:1m,ready-after:2s,stop-after:1h")
	f.Fuzz(func(t *testing.T, text string) {
		if b, _ := behaviourOf(text); min(b.After, b.ReadyAfter, b.StopAfter) < 0 || b.ExitCode < 0 || b.ExitCode > 255 {
			t.Errorf("got %+v", b)
		}
	})
}
