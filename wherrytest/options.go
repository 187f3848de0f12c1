package wherrytest

import (
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/wherry-k8s/wherry/internal/admission/webhook"
)

// Option changes the cluster that New starts.
type Option func(*options)

type options struct {
	nodes       int
	controllers []string
	manifests   []string
	rules       []func(*corev1.Pod, *corev1.Container) Behaviour
	webhooks    webhook.Detours
	patience    time.Duration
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
// Namespaces, definitions and whatever else the rest may need go first. A folder
// with a kustomization.yaml gives the resources that it lists, without its patches.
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

// Webhook leads the calls for a webhook's Service to a server in the test. Its URL is on loopback, with
// HTTP or HTTPS, and its certificate is not checked. It serves conversion webhooks too.
func Webhook(namespace, service, url string) Option {
	return func(o *options) {
		if o.webhooks.Services == nil {
			o.webhooks.Services = map[string]string{}
		}
		o.webhooks.Services[namespace+"/"+service] = url
	}
}

// SkipWebhooks has some admission webhooks allow everything unasked. Each name is a webhook's, or a whole configuration's.
func SkipWebhooks(names ...string) Option {
	return func(o *options) { o.webhooks.Skipped = append(o.webhooks.Skipped, names...) }
}

// Patience sets how long Eventually waits.
func Patience(d time.Duration) Option { return func(o *options) { o.patience = d } }
