package wherrytest

import (
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/wherry-k8s/wherry/internal/node/simulated"
)

// Option changes the cluster that New starts.
type Option func(*options)

type options struct {
	nodes       int
	controllers []string
	manifests   []string
	rules       []func(*corev1.Pod, *corev1.Container) Behaviour
}

// Nodes sets the number of simulated nodes, which are named node-1 and so on.
// With none, pods stay pending unless the test registers nodes itself.
func Nodes(n int) Option { return func(o *options) { o.nodes = n } }

// Controllers selects the controllers that run: a name adds one, "-name" leaves
// one out of all, and "none" runs none, as in envtest.
func Controllers(selection ...string) Option {
	return func(o *options) { o.controllers = append(o.controllers, selection...) }
}

// Manifests applies the YAML and JSON in files and folders before New returns.
// Namespaces, definitions and whatever else the rest may need go first.
func Manifests(paths ...string) Option {
	return func(o *options) { o.manifests = append(o.manifests, paths...) }
}

// Image makes the containers that have exactly this image behave in some way.
func Image(image string, b Behaviour) Option {
	return Containers(func(_ *corev1.Pod, c *corev1.Container) Behaviour {
		if c.Image == image {
			return b
		}
		return Behaviour{}
	})
}

// Containers adds a rule for how containers behave. Before each start of a
// container the rules are asked in order, until one returns more than the zero
// Behaviour. Rules are called concurrently, and must not change their arguments.
func Containers(rule func(*corev1.Pod, *corev1.Container) Behaviour) Option {
	return func(o *options) { o.rules = append(o.rules, rule) }
}

// Behaviour is what a simulated container does. With the zero value it finishes at
// once if it is meant to finish, as in a Job or an init container, and otherwise runs.
type Behaviour struct {
	chosen bool
	does   simulated.Behaviour
}

// Run runs, ready, until it is stopped.
func Run() Behaviour { return Behaviour{chosen: true} }

// StayUnready runs, and never becomes ready.
func StayUnready() Behaviour { return Behaviour{true, simulated.Behaviour{Unready: true}} }

// Exit ends with a code after some time on the cluster's clock. A code other than 0 is a crash.
func Exit(code int32, after time.Duration) Behaviour {
	return Behaviour{true, simulated.Behaviour{Exit: true, ExitCode: code, After: after}}
}

// FailToPull never starts, because its image cannot be found.
func FailToPull() Behaviour { return Behaviour{true, simulated.Behaviour{PullError: "not found"}} }

func (o *options) behaviour(pod *corev1.Pod, container *corev1.Container) simulated.Behaviour {
	for _, rule := range o.rules {
		if b := rule(pod, container); b.chosen {
			return b.does
		}
	}
	return simulated.Default(pod, container)
}
