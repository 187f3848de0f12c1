package wherrytest

import (
	"context"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/rest"

	"github.com/wherry-k8s/wherry/internal/node/simulated"
	"github.com/wherry-k8s/wherry/internal/server/testcluster"
)

// Behaviour is what a simulated container does. With the zero value it finishes at
// once if it is meant to finish, as in a Job or an init container, and otherwise runs.
// It is never ready before its probes' initial delays have passed on the cluster's clock.
type Behaviour struct {
	// chosen says that does replaces the default. Its two delays apply in any case.
	chosen bool
	does   simulated.Behaviour
	// call is a pointer so that Behaviours can be compared.
	call *func(context.Context, *rest.Config, *corev1.Pod) error
}

// Run runs, ready, until it is stopped.
func Run() Behaviour { return Behaviour{chosen: true} }

// StayUnready runs, and never becomes ready.
func StayUnready() Behaviour {
	return Behaviour{chosen: true, does: simulated.Behaviour{Unready: true}}
}

// Exit ends with a code after some time on the cluster's clock. A code other than 0 is a crash.
func Exit(code int32, after time.Duration) Behaviour {
	return Behaviour{chosen: true, does: simulated.Behaviour{Exit: true, ExitCode: code, After: after}}
}

// FailToPull never starts, because its image cannot be found.
func FailToPull() Behaviour {
	return Behaviour{chosen: true, does: simulated.Behaviour{PullError: "not found"}}
}

// Call runs a function as the container's program, with a client configuration for the pod's ServiceAccount. The
// container ends when it returns: with 0, or with 1 and the error in its log. Its context ends when the container is stopped.
//
// Settle waits for the function if the container is meant to finish, so that must not call the cluster's methods.
func Call(program func(ctx context.Context, config *rest.Config, pod *corev1.Pod) error) Behaviour {
	return Behaviour{chosen: true, call: &program}
}

// ReadyAfter makes the container slow to become ready, by the cluster's clock.
func (b Behaviour) ReadyAfter(d time.Duration) Behaviour {
	b.does.ReadyAfter = d
	return b
}

// StopAfter makes the container slow to end once it is told to, by the cluster's clock.
// It is killed when its grace period is over. It has no effect on a Call.
func (b Behaviour) StopAfter(d time.Duration) Behaviour {
	b.does.StopAfter = d
	return b
}

func (c *Cluster) rule(rules []func(*corev1.Pod, *corev1.Container) Behaviour) simulated.Rule {
	return func(pod *corev1.Pod, container *corev1.Container) simulated.Behaviour {
		var b Behaviour
		for i := 0; i < len(rules) && b == (Behaviour{}); i++ {
			b = rules[i](pod, container)
		}
		if !b.chosen {
			b.does.Exit = simulated.Default(pod, container).Exit
		}
		if b.call != nil {
			b.does.Program = c.program(*b.call)
		}
		return b.does
	}
}

func (c *Cluster) program(call func(context.Context, *rest.Config, *corev1.Pod) error) *simulated.Program {
	return new(simulated.Program(func(ctx context.Context, pod *corev1.Pod) error {
		account := testcluster.Account{Namespace: pod.Namespace, Name: pod.Spec.ServiceAccountName}
		config, err := c.inner.ClientConfig(testcluster.Client{Account: account})
		if err != nil {
			return err
		}
		return call(ctx, config, pod)
	}))
}
