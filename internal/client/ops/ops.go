// Package ops does what the client commands do: deploy, scale, roll, stop, export
// and explain. It speaks only the Kubernetes API, so it works with any cluster.
//
// An operation keeps its progress in the cluster and takes each step from what it
// sees there, so one that was interrupted is finished by running it again.
package ops

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/discovery"
	"k8s.io/client-go/dynamic"
	corev1client "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/rest"

	"github.com/wherry-k8s/wherry/internal/client/terminal"
)

// manager is the field manager of what deploy applies.
const manager = "wherry"

// Client runs operations, one at a time.
type Client struct {
	namespace string
	out, warn *terminal.Screen

	discovery *discovery.DiscoveryClient
	dynamic   *dynamic.DynamicClient
	quiet     *dynamic.DynamicClient // drops the server's warnings
	core      *corev1client.CoreV1Client
	kinds     []kind // nil until discovered
	warned    sync.Map
	// unlabelled holds, by UID, the outcomes of the revisions that the user may not label.
	unlabelled sync.Map
}

// New returns a client for a namespace. It reports progress on out, and warnings on warn.
func New(config *rest.Config, namespace string, out, warn *terminal.Screen) (*Client, error) {
	c := &Client{namespace: namespace, out: out, warn: warn}
	config = rest.CopyConfig(config)
	config.QPS, config.WarningHandler, config.UserAgent = -1, c, manager
	transport, err := rest.HTTPClientFor(config)
	if err != nil {
		return nil, err
	}
	if c.discovery, err = discovery.NewDiscoveryClientForConfigAndClient(config, transport); err != nil {
		return nil, err
	}
	if c.dynamic, err = dynamic.NewForConfigAndClient(config, transport); err != nil {
		return nil, err
	}
	if c.core, err = corev1client.NewForConfigAndClient(config, transport); err != nil {
		return nil, err
	}
	config.WarningHandler = rest.NoWarnings{}
	c.quiet, err = dynamic.NewForConfigAndClient(config, transport)
	return c, err
}

// HandleWarningHeader shows a warning from the server.
func (c *Client) HandleWarningHeader(_ int, _, text string) { c.warning("%s", text) }

// warning shows a warning, unless it has been shown already.
func (c *Client) warning(format string, args ...any) {
	text := fmt.Sprintf(format, args...)
	if _, repeated := c.warned.LoadOrStore(text, true); !repeated {
		c.out.Draw(nil)
		c.warn.Say("Warning: %s", text)
	}
}

// object is an object of any kind.
type object = unstructured.Unstructured

// as converts obj to a T. It stops at a field of the wrong type, such as a custom
// resource has when it gives a familiar name a new meaning.
func as[T any](obj *object) *T {
	typed := new(T)
	_ = runtime.DefaultUnstructuredConverter.FromUnstructured(obj.Object, typed)
	return typed
}

// modify updates an object, reading it again after each conflict. The edit
// returns false to leave it as it is.
func modify(
	ctx context.Context, api dynamic.ResourceInterface, name string, options metav1.UpdateOptions,
	edit func(*object) (bool, error), subresource ...string,
) (*object, error) {
	for {
		obj, err := api.Get(ctx, name, metav1.GetOptions{}, subresource...)
		if err != nil {
			return nil, err
		}
		if changed, err := edit(obj); err != nil || !changed {
			return obj, err
		}
		if obj, err = api.Update(ctx, obj, options, subresource...); !apierrors.IsConflict(err) {
			return obj, readable(err)
		}
	}
}

// remove deletes this very object, and not a later one of its name.
func remove(ctx context.Context, api dynamic.ResourceInterface, obj metav1.Object, options metav1.DeleteOptions) error {
	options.Preconditions = metav1.NewUIDPreconditions(string(obj.GetUID()))
	if err := api.Delete(ctx, obj.GetName(), options); !apierrors.IsNotFound(err) && !apierrors.IsConflict(err) {
		return err
	}
	return nil
}

func dryRun(on bool) []string {
	if on {
		return []string{metav1.DryRunAll}
	}
	return nil
}

// reportWrite reports a write, or one that was only tried.
func (c *Client) reportWrite(dry bool, format string, args ...any) {
	if dry {
		format += " (dry run)"
	}
	c.out.Say(format, args...)
}

// readable rewords the refusal of an invalid object. One cause stays on its line, and several become a list.
func readable(err error) error {
	name, causes := invalid(err)
	if name == "" || len(causes) == 0 {
		return err
	}
	var lines []string
	for _, cause := range causes {
		lines = append(lines, causeText(cause))
	}
	if len(lines) == 1 {
		return fmt.Errorf("%s is invalid: %s", name, lines[0])
	}
	return fmt.Errorf("%s is invalid:\n* %s", name, strings.Join(lines, "\n* "))
}

// invalid returns `Kind "name"` and the causes, if err is the refusal of an invalid object.
func invalid(err error) (string, []metav1.StatusCause) {
	status, ok := errors.AsType[*apierrors.StatusError](err)
	if !ok || !apierrors.IsInvalid(err) || status.ErrStatus.Details == nil {
		return "", nil
	}
	details := status.ErrStatus.Details
	return fmt.Sprintf("%s %q", details.Kind, details.Name), details.Causes
}

func causeText(cause metav1.StatusCause) string {
	if cause.Field == "" || cause.Field == "<nil>" {
		return cause.Message
	}
	return cause.Field + ": " + cause.Message
}

// errTimeout is the cause of a context that withTimeout has ended.
type errTimeout time.Duration

func (e errTimeout) Error() string { return fmt.Sprintf("timed out after %s", time.Duration(e)) }

// withTimeout bounds a wait. A timeout of 0 is no bound.
func withTimeout(ctx context.Context, timeout time.Duration) (context.Context, context.CancelFunc) {
	return context.WithTimeoutCause(ctx, cmp.Or(timeout, 1<<62), errTimeout(timeout))
}

// Core returns the client of the core API group, which package logs takes.
func (c *Client) Core() corev1client.CoreV1Interface { return c.core }

func allAs[T any](items []object) []*T {
	typed := make([]*T, len(items))
	for i := range items {
		typed[i] = as[T](&items[i])
	}
	return typed
}
