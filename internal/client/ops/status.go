package ops

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/client-go/util/workqueue"

	"github.com/wherry-k8s/wherry/internal/base/history"
	"github.com/wherry-k8s/wherry/internal/client/terminal"
	"github.com/wherry-k8s/wherry/internal/objects"
)

const (
	// maxJudged bounds the objects that a status asks `why` about.
	maxJudged = 200
	// defaultSpan is how far back a status looks.
	defaultSpan = time.Hour
)

// Status is how a cluster, or one namespace, is doing. Whatever the cluster cannot give is left out.
type Status struct {
	Version   string `json:"version"`
	Namespace string `json:"namespace,omitempty"`
	// History is the time that all points cover. It is nil if the cluster keeps none.
	History      *history.Frame `json:"history,omitempty"`
	Applications []*Application `json:"applications"`
	Problems     []Problem      `json:"problems,omitempty"`
	Certificates []Certificate  `json:"certificates,omitempty"`
	Ports        []Port         `json:"ports,omitempty"`
	// These two are only in the status of a whole cluster.
	Machines []Machine `json:"machines,omitempty"`
	Backup   *Backup   `json:"backup,omitempty"`
	// Omitted says what is missing for another reason, such as the user's rights.
	Omitted []string `json:"omitted,omitempty"`
}

// An Application is a workload that no other controls, with its measurements.
type Application struct {
	history.Series
	State   State  `json:"state"`
	Summary string `json:"summary,omitempty"`
	// Pods is nil for a kind that runs to completion.
	Pods      *PodCount `json:"pods,omitempty"`
	Revision  int64     `json:"revision,omitempty"`
	Addresses []string  `json:"addresses,omitempty"`

	state *state
	pods  []*corev1.Pod
}

// PodCount counts the ready pods of every revision. One that sleeps is ready.
type PodCount struct {
	Ready   int32 `json:"ready"`
	Desired int32 `json:"desired"`
}

// State is one word for how an application is doing.
type State string

// The states.
const (
	Ready     State = "Ready"
	Asleep    State = "Asleep"
	Stopped   State = "Stopped" // scaled to zero
	Starting  State = "Starting"
	Canary    State = "Canary"
	Paused    State = "Paused"
	Failing   State = "Failing"
	Scheduled State = "Scheduled" // a CronJob that has no Job
	Running   State = "Running"
	Completed State = "Completed"
)

// A Problem is what `why` says of one object.
type Problem struct {
	history.Subject
	*Obstacle
	// Notice marks one that needs no mending, or not yet.
	Notice bool `json:"notice,omitempty"`
	// Commands carry out the remedy, or show more.
	Commands []string `json:"commands,omitempty"`
}

// StatusOptions choose what a Status covers.
type StatusOptions struct {
	// AllNamespaces is given up for the client's own if the user may see no more than that.
	AllNamespaces bool
	Span          time.Duration
}

// Status looks at everything once. After a first call, several may run at a time.
func (c *Client) Status(ctx context.Context, o StatusOptions) (*Status, error) {
	namespace := c.namespace
	if o.AllNamespaces {
		namespace = ""
	}
	in, err := c.takeInventory(ctx, namespace)
	if apierrors.IsForbidden(err) && o.AllNamespaces {
		in, err = c.takeInventory(ctx, c.namespace)
	}
	if err != nil {
		return nil, err
	}
	s := &Status{Version: in.version, Namespace: in.namespace, Applications: in.applications()}
	s.History = c.measure(ctx, in, o.Span, s.Applications).frame
	if in.namespace == "" {
		s.Machines = c.machines(ctx, in, o.Span)
		s.Backup = c.lastBackup(ctx, in, s.History != nil)
	}
	s.Certificates, s.Ports = c.certificates(ctx, in), in.openPorts()
	s.Problems = c.judge(ctx, in, s.Applications, in.others())
	s.Omitted = in.omitted
	return s, ctx.Err()
}

// A question is one call of `why`, and its answer.
type question struct {
	ref
	application *Application // nil for any other object
	summary     string
	obstacle    *Obstacle
	err         error
}

// judge sets the states of the applications that are in doubt, and returns their problems and those of some others, the worst first.
func (c *Client) judge(ctx context.Context, in *inventory, applications []*Application, others []ref) (problems []Problem) {
	var questions []*question
	for _, app := range applications {
		if app.inDoubt() {
			questions = append(questions, &question{ref: app.state.ref, application: app})
		}
	}
	for _, r := range others {
		questions = append(questions, &question{ref: r})
	}
	if more := len(questions) - maxJudged; more > 0 {
		questions = questions[:maxJudged]
		in.omitted = append(in.omitted, "the problems of "+terminal.Count(more, "more object")+": ask for one namespace")
	}
	workqueue.ParallelizeUntil(ctx, parallelism, len(questions), func(i int) {
		q := questions[i]
		q.summary, q.obstacle, q.err = c.why(ctx, q.ref)
	})

	for _, q := range questions {
		if q.err != nil {
			in.omit("why "+q.ref.String(), q.err)
		} else if p, found := q.conclude(); found && !slices.ContainsFunc(problems, p.follows) {
			problems = append(problems, p)
		}
	}
	for _, app := range applications {
		if p, undone := app.undoneRelease(); undone {
			problems = append(problems, p)
		}
		if p, restarted := app.recentRestart(); restarted {
			problems = append(problems, p)
		}
	}
	notices := slices.DeleteFunc(slices.Clone(problems), func(p Problem) bool { return !p.Notice })
	return append(slices.DeleteFunc(problems, func(p Problem) bool { return p.Notice }), notices...)
}

// follows reports whether an object that is no workload only repeats an earlier problem, as an Ingress does its backend's.
func (p Problem) follows(earlier Problem) bool {
	passesOn := slices.Contains([]string{"Ingress", "Service", "HTTPRoute", "GRPCRoute"}, p.Kind)
	return passesOn && p.Namespace == earlier.Namespace && p.Reason == earlier.Reason && earlier.Kind != "Ingress" &&
		strings.Contains(p.Cause, earlier.Cause)
}

func (q *question) conclude() (p Problem, found bool) {
	o, app := q.obstacle, q.application
	if app != nil {
		app.Summary, app.State = q.summary, app.stateFor(o)
	}
	if !o.known() || app != nil && app.State == Running {
		return p, false
	}
	p = Problem{Subject: q.subject(), Obstacle: o, Notice: o.underWay() || app != nil && app.State != Failing}
	if app != nil {
		p.Commands = app.state.commands(o)
	} else {
		p.Commands = q.ref.commands("kubectl describe %s", "kubectl edit %s")
	}
	return p, true
}

func (r ref) subject() history.Subject {
	return history.Subject{Kind: r.kind.Kind, Namespace: r.namespace, Name: r.name}
}

// inDoubt reports whether it takes `why` to say how an application is doing.
func (a *Application) inDoubt() bool {
	s := a.state
	return s.Kind == "CronJob" || !s.done() || s.current == nil || s.DeletionTimestamp != nil ||
		s.failingRequests() != nil || s.restarts() > 0
}

// stateFor returns the word for an application that has an obstacle, or nil.
func (a *Application) stateFor(o *Obstacle) State {
	keepsPods := a.Pods != nil
	switch {
	case o == nil && !keepsPods:
		return Completed
	case o == nil && a.Pods.Desired == 0:
		return Stopped
	case o == nil && slices.ContainsFunc(a.pods, objects.PodAsleep) && !slices.ContainsFunc(a.pods, isAwake):
		return Asleep
	case o == nil:
		return Ready
	case o.Reason == unknown && a.Kind == "CronJob":
		return Scheduled
	case o.underWay() && keepsPods:
		return Starting
	case o.underWay():
		return Running
	}
	return cmp.Or(map[string]State{"Canary": Canary, "Paused": Paused}[o.Reason], Failing)
}

// underWay reports whether nothing has gone wrong so far. A probe that has failed asks for the log.
func (o *Obstacle) underWay() bool {
	return o.Reason == starting || o.Reason == unknown || o.Reason == "Preempting" || o.Reason == "Probe" && !o.showLog
}

func isAwake(pod *corev1.Pod) bool { return !objects.PodAsleep(pod) && !objects.PodFinished(pod) }

// undoneRelease tells of a canary that was rolled back, until the next release.
func (a *Application) undoneRelease() (Problem, bool) {
	t := a.state.trial()
	if t == nil || !t.Undone {
		return Problem{}, false
	}
	o := &Obstacle{
		Reason: "RolledBack", Cause: "its last release was rolled back, because " + t.Outcome,
		Remedy: "mend the new revision, and deploy it again",
	}
	commands := a.state.ref.commands("wherry history %s", "wherry logs %s")
	return Problem{Subject: a.Subject, Obstacle: o, Notice: true, Commands: commands}, true
}

// recentRestart tells of a crash in the last day that the application has got over.
func (a *Application) recentRestart() (Problem, bool) {
	o, at := a.state.lastExit()
	if o == nil || a.State == Failing || time.Since(at) > 24*time.Hour || objects.EndedByNode(o.container.LastTerminationState.Terminated) {
		return Problem{}, false
	}
	o.Cause, o.showLog = fmt.Sprintf("it was restarted at %s, when %s", moment(at), o.Cause), true
	return Problem{Subject: a.Subject, Obstacle: o, Notice: true, Commands: a.state.commands(o)}, true
}
