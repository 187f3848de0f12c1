package agent_test

import (
	"fmt"
	"strings"
	"testing"
	"time"

	schedulingv1 "k8s.io/api/scheduling/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	schedulingclient "k8s.io/client-go/kubernetes/typed/scheduling/v1"
)

func TestAShutdownStopsPodsByPriorityAndSharesOutItsTime(t *testing.T) {
	s := newStage(t)
	high := &schedulingv1.PriorityClass{ObjectMeta: metav1.ObjectMeta{Name: "high"}, Value: 1000}
	s.check(schedulingclient.NewForConfigOrDie(s.server.RESTConfig()).PriorityClasses().Create(t.Context(), high, metav1.CreateOptions{}))
	s.create("p", `
terminationGracePeriodSeconds: 3600
containers: [{name: deaf, image: any, lifecycle: {preStop: {exec: {command: [preStop]}}}}]`)
	s.create("database", `{priorityClassName: high, containers: [{name: database, image: any}]}`)
	s.pass(0)
	close(s.drained)

	go func() {
		s.stopPods()
		s.note("done")
	}()
	s.await("drain, preStop deaf, term deaf", s.noted)
	s.pass(0)
	s.same(s.summary(), "Running unready")
	s.clock.Advance(20 * time.Second)
	s.pass(0)
	s.same(s.noted(), "drain, preStop deaf, term deaf")

	s.clock.Advance(10 * time.Second) // Half of the minute is the lower priority's.
	s.await("true", func() string { return fmt.Sprint(strings.HasSuffix(s.noted(), "done")) })
	s.pass(0)
	if calls := s.noted(); !strings.Contains(calls, "kill deaf") || !strings.Contains(calls, "term database") {
		t.Errorf("the calls were %s", calls)
	}
	if summary := s.summary(); !strings.HasPrefix(summary, "Running ") || strings.Contains(summary, "+") {
		t.Errorf("the pod is %s, and should neither have ended nor restarted", summary)
	}
}

func TestAShutdownNeitherWakesNorWaitsForASleepingPod(t *testing.T) {
	s := newSleeper(t)
	s.passMinutes(11)
	go func() {
		s.stopPods()
		s.note("done")
	}()
	s.await("term a, done", s.noted) // The clock stands still.
}
