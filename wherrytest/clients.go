package wherrytest

import (
	"k8s.io/client-go/rest"

	"github.com/wherry-k8s/wherry/internal/server/testcluster"
)

// ClientOption changes the client that ClientConfig describes.
type ClientOption func(*clientOptions)

type clientOptions struct{ testcluster.Client }

// ServiceAccount gives the client the identity and the rights of an account, which must exist.
func ServiceAccount(namespace, name string) ClientOption {
	return func(o *clientOptions) { o.Account = testcluster.Account{Namespace: namespace, Name: name} }
}

// Hostile has the client's calls meet every Fault, at random. A correct controller only gets slower. The seed
// decides which calls meet what, by their order for each verb and resource, and a test that fails prints it.
func Hostile(seed uint64) ClientOption { return func(o *clientOptions) { o.Seed = &seed } }

// ClientConfig is RESTConfig for a client with options, such as the controller that is being tested.
func (c *Cluster) ClientConfig(opts ...ClientOption) *rest.Config {
	c.t.Helper()
	var o clientOptions
	for _, opt := range opts {
		opt(&o)
	}
	config, err := c.inner.ClientConfig(o.Client)
	c.must(err)
	return config
}

// Fault is something that any Kubernetes may do to a call.
type Fault string

// The faults.
const (
	// Conflict has somebody else write the object just before an update, a patch or a delete.
	// The call fails with 409 if it names the resourceVersion that it read.
	Conflict = Fault(testcluster.Conflict)
	// TooManyRequests refuses a call with 429, and Unavailable with 503.
	TooManyRequests = Fault(testcluster.TooManyRequests)
	Unavailable     = Fault(testcluster.Unavailable)
	// Timeout carries a write out, and then answers 504.
	Timeout = Fault(testcluster.Timeout)
	// Restart carries a call out, and then drops the client's connections and watches, and its calls for the next 200 ms.
	Restart = Fault(testcluster.Restart)
	// Lag holds a watch's next events back for a second, so that a cache is stale.
	Lag = Fault(testcluster.Lag)
	// Expired ends a watch with 410, so that its client misses events and must list again.
	Expired = Fault(testcluster.Expired)
)

// Inject has the next call of a verb on a resource meet a fault, whichever client makes it. The verb is as in
// RBAC, and the resource is such as "secrets", "sites.example.com" or "deployments/status". Lag and Expired take the
// verb "watch", and act on the watches that are open. The test fails at its end if no call has met the fault.
func (c *Cluster) Inject(fault Fault, verb, resource string) {
	c.t.Helper()
	c.must(c.inner.Inject(testcluster.Fault(fault), verb, resource))
}

// Rights is how a ServiceAccount's roles fit its requests. Each entry is a verb and a
// resource, such as "update deployments.apps/status", and the lists are sorted.
type Rights struct {
	// Denied is what it has asked for, and was not allowed.
	Denied []string
	// Unused is what bindings grant it by name, and no request has needed. That includes
	// rights that it holds only in order to grant them, or to set owner references.
	Unused []string
}

// Rights reports on what a ServiceAccount has asked so far.
func (c *Cluster) Rights(namespace, serviceAccount string) Rights {
	c.t.Helper()
	rights, err := c.inner.Rights(testcluster.Account{Namespace: namespace, Name: serviceAccount})
	c.must(err)
	return Rights(rights)
}
