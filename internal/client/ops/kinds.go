package ops

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/discovery"
	"k8s.io/client-go/dynamic"

	"github.com/wherry-k8s/wherry/internal/base/apistatus"
	"github.com/wherry-k8s/wherry/internal/client/manifest"
)

// A kind is one version of a resource that the cluster serves.
type kind struct {
	metav1.APIResource // with its group and version
	scalable           bool
}

func builtin(group, name string) kind {
	plural, _ := meta.UnsafeGuessKindToResource(schema.GroupVersionKind{Kind: name}) // It is right for every built-in kind.
	return kind{APIResource: metav1.APIResource{Group: group, Version: "v1", Kind: name, Name: plural.Resource, Namespaced: true}}
}

func (k kind) is(group, name string) bool { return k.Group == group && k.Kind == name }

func (k kind) groupKind() string { return schema.GroupKind{Group: k.Group, Kind: k.Kind}.String() }

func (k kind) apiVersion() string {
	return schema.GroupVersion{Group: k.Group, Version: k.Version}.String()
}

func (k kind) names() []string {
	return append([]string{strings.ToLower(k.Kind), k.Name}, k.ShortNames...)
}

func (c *Client) api(k kind, namespace string) dynamic.ResourceInterface {
	return k.in(c.dynamic, namespace)
}

// quietly is like api, but drops warnings. It is for sweeps over all kinds, where the user did not ask for the deprecated ones.
func (c *Client) quietly(k kind, namespace string) dynamic.ResourceInterface {
	return k.in(c.quiet, namespace)
}

func (k kind) in(client dynamic.Interface, namespace string) dynamic.ResourceInterface {
	if !k.Namespaced {
		namespace = ""
	}
	return client.Resource(schema.GroupVersionResource{Group: k.Group, Version: k.Version, Resource: k.Name}).Namespace(namespace)
}

// discover learns the kinds, in the server's order of preference.
func (c *Client) discover(ctx context.Context) error {
	if c.kinds != nil {
		return nil
	}
	groups, lists, err := c.discovery.ServerGroupsAndResourcesWithContext(ctx)
	switch {
	case apierrors.IsUnauthorized(err):
		return apistatus.CredentialRefused()
	case err != nil && !discovery.IsGroupDiscoveryFailedError(err): // one broken extension must not stop the rest
		return fmt.Errorf("cannot reach the cluster: %w", err)
	}
	served := map[string][]metav1.APIResource{}
	for _, list := range lists {
		served[list.GroupVersion] = list.APIResources
	}
	for _, group := range groups {
		for _, version := range group.Versions {
			resources := served[version.GroupVersion]
			for _, r := range resources {
				r.Group, r.Version = group.Name, version.Version
				if !strings.Contains(r.Name, "/") {
					scalable := slices.ContainsFunc(resources, func(sub metav1.APIResource) bool { return sub.Name == r.Name+"/scale" })
					c.kinds = append(c.kinds, kind{r, scalable})
				}
			}
		}
	}
	return nil
}

// kindNamed understands what kubectl does: deploy, deployments, Deployment, deployment.apps, deployments.v1.apps.
func (c *Client) kindNamed(word string) (kind, error) {
	name, group, _ := strings.Cut(strings.ToLower(word), ".")
	var known []string
	for _, k := range c.kinds {
		if slices.Contains(k.names(), name) && (group == "" || group == k.Group || group == k.Version+"."+k.Group) {
			return k, nil
		}
		known = append(known, k.names()...)
	}
	return kind{}, fmt.Errorf("the cluster has no kind %q%s", word, suggestion(word, known))
}

func (c *Client) kindOf(obj *object) (kind, error) {
	var others, known []string
	for _, k := range c.kinds {
		switch {
		case k.Kind != obj.GetKind():
			known = append(known, k.Kind)
		case k.apiVersion() == obj.GetAPIVersion():
			return k, nil
		default:
			others = append(others, k.apiVersion())
		}
	}
	if len(others) > 0 {
		return kind{}, fmt.Errorf("the cluster does not serve %s in %s: use apiVersion %s",
			obj.GetKind(), obj.GetAPIVersion(), strings.Join(others, " or "))
	}
	if near := suggestion(obj.GetKind(), known); near != "" {
		return kind{}, fmt.Errorf("the cluster has no kind %q%s", obj.GetKind(), near)
	}
	return kind{}, fmt.Errorf("the cluster has no kind %q: install its CustomResourceDefinition, or deploy that with it", obj.GetKind())
}

func suggestion(word string, known []string) string {
	if near := manifest.Nearest(word, known); near != "" {
		return fmt.Sprintf(": did you mean %q?", near)
	}
	return ""
}

// storedKinds returns one version of each kind whose objects last, and can be listed and deleted.
func (c *Client) storedKinds() (kinds []kind) {
	seen := map[string]bool{}
	for _, k := range c.kinds {
		if !seen[k.groupKind()] && k.Kind != "Event" && slices.Contains(k.Verbs, "list") && slices.Contains(k.Verbs, "delete") {
			seen[k.groupKind()] = true
			kinds = append(kinds, k)
		}
	}
	return kinds
}

// A ref names an object.
type ref struct {
	kind            kind
	namespace, name string
}

func (r ref) String() string { return strings.ToLower(r.kind.Kind) + "/" + r.name }

func (c *Client) at(r ref) dynamic.ResourceInterface { return c.api(r.kind, r.namespace) }

func (c *Client) get(ctx context.Context, r ref) (*object, error) {
	return c.at(r).Get(ctx, r.name, metav1.GetOptions{})
}

// kindAndName names an object as KIND/NAME.
func kindAndName(obj *object) string { return strings.ToLower(obj.GetKind()) + "/" + obj.GetName() }

// refs reads `KIND/NAME...` or `KIND NAME...`.
func (c *Client) refs(ctx context.Context, args []string) (refs []ref, err error) {
	if len(args) == 0 || len(args) == 1 && !strings.Contains(args[0], "/") {
		return nil, errors.New("name an object as KIND/NAME, such as deployment/web")
	}
	if err := c.discover(ctx); err != nil {
		return nil, err
	}
	prefix := ""
	if !strings.Contains(args[0], "/") {
		prefix, args = args[0]+"/", args[1:]
	}
	for _, arg := range args {
		word, name, _ := strings.Cut(prefix+arg, "/")
		if name == "" || strings.Contains(name, "/") {
			return nil, fmt.Errorf("%q is not KIND/NAME", prefix+arg)
		}
		k, err := c.kindNamed(word)
		if err != nil {
			return nil, err
		}
		refs = append(refs, ref{k, c.namespace, name})
	}
	return refs, nil
}

// ref reads `KIND/NAME` or `KIND NAME`.
func (c *Client) ref(ctx context.Context, args []string) (ref, error) {
	refs, err := c.refs(ctx, args)
	if err != nil {
		return ref{}, err
	}
	if len(refs) > 1 {
		return ref{}, fmt.Errorf("name one object, not %d", len(refs))
	}
	return refs[0], nil
}

// Complete returns the ways to finish the last word of KIND/NAME or KIND NAME.
func (c *Client) Complete(ctx context.Context, args []string, partial string) (words []string) {
	if c.discover(ctx) != nil {
		return nil
	}
	word, _, joined := strings.Cut(partial, "/")
	prefix := word + "/"
	if !joined && len(args) > 0 && !strings.Contains(args[0], "/") {
		word, prefix, joined = args[0], "", true
	}
	if !joined {
		for _, k := range c.storedKinds() {
			words = append(words, strings.ToLower(k.Kind)+"/")
		}
	} else if k, err := c.kindNamed(word); err == nil {
		if list, err := c.api(k, c.namespace).List(ctx, metav1.ListOptions{}); err == nil {
			for _, obj := range list.Items {
				words = append(words, prefix+obj.GetName())
			}
		}
	}
	return slices.DeleteFunc(words, func(w string) bool { return !strings.HasPrefix(w, partial) })
}
