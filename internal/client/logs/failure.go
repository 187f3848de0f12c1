package logs

import (
	"cmp"
	"context"
	"slices"
	"time"

	corev1client "k8s.io/client-go/kubernetes/typed/core/v1"

	"github.com/wherry-k8s/wherry/internal/base/logapi"
)

// terminated is the exit code of a process that SIGTERM ended, as a sidecar is once its pod has failed.
const terminated = 143

// LastFailure returns the run that best shows why a workload failed, among those that ended after
// a time, with its last q.Tail lines. That is the latest to fail of itself, or else the latest.
// The run is nil if there is none, and the lines are if they cannot be read.
func LastFailure(ctx context.Context, client corev1client.CoreV1Interface, q Query, after time.Time) (*logapi.Run, []Line) {
	r := newReader(client, q)
	runs, _ := r.findRuns(ctx)
	runs = slices.DeleteFunc(runs, func(run *run) bool { return !run.End.After(after) })
	if len(runs) == 0 {
		return nil, nil
	}
	telling := func(r *run) int {
		if r.ExitCode == 0 || r.ExitCode == terminated {
			return 0
		}
		return 1
	}
	last := slices.MaxFunc(runs, func(a, b *run) int {
		return cmp.Or(telling(a)-telling(b), a.End.Compare(b.End), cmp.Compare(a.Attempt, b.Attempt))
	})
	var lines []Line
	_ = r.tail(ctx, []*run{last}, func(line Line) error {
		lines = append(lines, line)
		return nil
	})
	return &last.Run, lines
}
