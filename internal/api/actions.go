package api

import (
	"net/http"

	authenticationv1 "k8s.io/api/authentication/v1"
	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/registry"
)

func (s *Server) actionEndpoints() []Endpoint {
	core := corev1.SchemeGroupVersion
	// action is a namespaced core resource to which an object of kind gvk is posted.
	action := func(name string, gvk schema.GroupVersionKind, serve func(*Call) error) Endpoint {
		e := Endpoint{GroupVersion: core, Serve: serve}
		e.APIResource = metav1.APIResource{Name: name, Namespaced: true, Kind: gvk.Kind, Verbs: []string{"create"}}
		if gvk.GroupVersion() != core {
			e.Group, e.Version = gvk.Group, gvk.Version
		}
		return e
	}
	bindings := action("bindings", core.WithKind("Binding"), s.serveBinding)
	bindings.SingularName = "binding"
	return []Endpoint{
		bindings,
		action("pods/binding", core.WithKind("Binding"), s.serveBinding),
		action("pods/eviction", policyv1.SchemeGroupVersion.WithKind("Eviction"), s.serveEviction),
		action("serviceaccounts/token", authenticationv1.SchemeGroupVersion.WithKind("TokenRequest"), s.serveToken),
		{GroupVersion: core, Serve: serveComponents, APIResource: metav1.APIResource{
			Name: "componentstatuses", SingularName: "componentstatus", Kind: "ComponentStatus", ShortNames: []string{"cs"}, Verbs: []string{"get", "list"},
		}},
	}
}

// decodeAction reads the object that is posted to a subresource. It goes by the name of the object acted on.
func (c *Call) decodeAction(gvk schema.GroupVersionKind, obj kinds.Object) (registry.Request, error) {
	req, err := c.CreateRequest()
	if err != nil {
		return req, err
	}
	if err := c.Decode(gvk, obj); err != nil {
		return req, err
	}
	switch {
	case obj.GetNamespace() != "" && obj.GetNamespace() != c.Namespace:
		return req, apierrors.NewBadRequest("the namespace of the provided object does not match the namespace sent on the request")
	case obj.GetName() == "":
		obj.SetName(req.Name)
	case req.Name != "" && obj.GetName() != req.Name:
		return req, apierrors.NewBadRequest("name in URL does not match name in " + gvk.Kind + " object")
	}
	obj.SetNamespace(c.Namespace)
	obj.GetObjectKind().SetGroupVersionKind(gvk)
	req.Object = obj
	return req, nil
}

func (c *Call) replyDone() error {
	return c.ReplyStatus(metav1.Status{Status: metav1.StatusSuccess, Code: http.StatusCreated})
}

func (s *Server) serveBinding(c *Call) error {
	req, err := c.decodeAction(corev1.SchemeGroupVersion.WithKind("Binding"), &corev1.Binding{})
	if err != nil {
		return err
	}
	if req, err = s.Registry.Bind(c.Context(), req); err != nil {
		return err
	}
	if _, err := s.Registry.Do(c.Context(), req); err != nil {
		return err
	}
	return c.replyDone()
}

func (s *Server) serveEviction(c *Call) error {
	req, err := c.decodeAction(policyv1.SchemeGroupVersion.WithKind("Eviction"), &policyv1.Eviction{})
	if err != nil {
		return err
	}
	if err := s.Evict(c.Context(), s.Registry, req); err != nil {
		return err
	}
	return c.replyDone()
}

func (s *Server) serveToken(c *Call) error {
	gvk := authenticationv1.SchemeGroupVersion.WithKind("TokenRequest")
	req, err := c.decodeAction(gvk, &authenticationv1.TokenRequest{})
	if err != nil {
		return err
	}
	w := &registry.Write{Request: req, New: req.Object}
	if err := s.Registry.Admit(c.Context(), w); err != nil {
		return err
	}
	token := w.New.(*authenticationv1.TokenRequest)
	if err := s.Tokens.Issue(s.store.Durable(), req.Namespace, req.Name, token); err != nil {
		return err
	}
	if req.DryRun {
		token.Status.Token = ""
	}
	token.CreationTimestamp = s.Registry.Now()
	token.SetGroupVersionKind(gvk)
	return c.Reply(http.StatusCreated, token)
}

// serveComponents reports the control plane's parts. They are this process, so
// they are as healthy as it is.
func serveComponents(c *Call) error {
	c.Warn("v1 ComponentStatus is deprecated in v1.19+")
	list := &corev1.ComponentStatusList{TypeMeta: metav1.TypeMeta{APIVersion: "v1", Kind: "ComponentStatusList"}}
	health := corev1.ComponentCondition{Type: corev1.ComponentHealthy, Status: corev1.ConditionTrue, Message: "ok"}
	if err := c.server.store.Health(); err != nil {
		health = corev1.ComponentCondition{Type: corev1.ComponentHealthy, Status: corev1.ConditionFalse, Error: err.Error()}
	}
	for _, name := range []string{"controller-manager", "scheduler", "store"} {
		status := corev1.ComponentStatus{ObjectMeta: metav1.ObjectMeta{Name: name}, Conditions: []corev1.ComponentCondition{health}}
		if c.Info.Verb == "get" && name == c.Info.Name {
			status.APIVersion, status.Kind = "v1", "ComponentStatus"
			return c.Reply(http.StatusOK, &status)
		}
		list.Items = append(list.Items, status)
	}
	if c.Info.Verb == "get" {
		return apierrors.NewNotFound(corev1.Resource("componentstatuses"), c.Info.Name)
	}
	return c.Reply(http.StatusOK, list)
}
