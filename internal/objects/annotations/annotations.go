// Package annotations reads what an Ingress asks of the edge: its routes, and
// the annotations that charts carry for ingress-nginx and other controllers.
//
// A value that cannot be honoured draws a warning. If it was meant to protect
// something, the Ingress's routes are refused as well.
package annotations

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	networkingv1 "k8s.io/api/networking/v1"

	"github.com/wherry-k8s/wherry/internal/base/filters"
	"github.com/wherry-k8s/wherry/internal/objects"
)

const (
	nginx = "nginx.ingress.kubernetes.io/"
	// maxText bounds a value that is copied to each route or answer.
	maxText = 2048
)

// Settings is what one Ingress asks for.
type Settings struct {
	Routes []Route
	// Default is for the requests that match no rule of any Ingress.
	Default *Route
	// Filters lacks what takes other objects: the users of Passwords, and the backend of AuthService.
	Filters     filters.Set
	Passwords   *Passwords
	AuthService *Service

	HTTPS Upgrade
	// WWW has each host's twin, with or without "www.", redirect to it.
	WWW bool
	// HTTP2, TLS and ConnectTimeout say how pods are spoken to.
	HTTP2, TLS     bool
	ConnectTimeout time.Duration

	// Refusals say why every route is refused, Faults why one is not served, and Ignored what has no effect.
	Refusals, Faults, Ignored []string
}

// Service is a port of a Service.
type Service struct {
	Namespace, Name string
	Port            int32
}

// Backend returns the Service as a rule would name it.
func (s *Service) Backend() networkingv1.IngressServiceBackend {
	return networkingv1.IngressServiceBackend{Name: s.Name, Port: networkingv1.ServiceBackendPort{Number: s.Port}}
}

// Upgrade says when HTTP is redirected to HTTPS.
type Upgrade int

// The times to redirect.
const (
	Unstated Upgrade = iota
	Never
	// WithCertificate is once the host has one.
	WithCertificate
	// WithTLS is also while the one that the Ingress lists is missing.
	WithTLS
	Always
)

// Parse reads an Ingress.
func Parse(in *networkingv1.Ingress) *Settings {
	p := &parser{Settings: &Settings{}, in: in}
	if len(in.Annotations) > 0 {
		p.unread = maps.Clone(in.Annotations)
		p.readAccess()
		p.readTraffic()
		p.readRouting()
		for _, key := range slices.Sorted(maps.Keys(p.unread)) {
			p.judgeUnread(key)
		}
	}
	p.Filters.Refuse = len(p.Refusals) > 0
	p.addRoutes()
	return p.Settings
}

// AllRoutes returns Default, if there is one, and then Routes.
func (s *Settings) AllRoutes() []Route {
	if s.Default == nil {
		return s.Routes
	}
	return append([]Route{*s.Default}, s.Routes...)
}

// Warnings returns what the writer of the Ingress should be told.
func (s *Settings) Warnings() (all []string) {
	for _, refusal := range s.Refusals {
		all = append(all, refusal+", so every request for this Ingress is refused")
	}
	return slices.Concat(all, s.Faults, s.Ignored)
}

type parser struct {
	*Settings
	in     *networkingv1.Ingress
	unread map[string]string

	regex, canary    bool
	rewrite, appRoot filters.Template
	redirect         *filters.Redirect
	patterns         objects.Patterns
}

func (p *parser) has(name string) bool {
	_, ok := p.in.Annotations[nginx+name]
	return ok
}

// read sets *to from one of ingress-nginx's annotations. A garbled one leaves it as it is, and draws a warning.
func read[T any](p *parser, name string, to *T, parse func(string) (T, error)) {
	if fault := take(p, name, to, parse); fault != "" {
		p.Ignored = append(p.Ignored, fault+", so it is not applied")
	}
}

// need is read for an annotation that protects, without which nothing may be served.
func need[T any](p *parser, name string, to *T, parse func(string) (T, error)) {
	if fault := take(p, name, to, parse); fault != "" {
		p.Refusals = append(p.Refusals, fault)
	}
}

// take does not quote the value, in which somebody may have put a password.
func take[T any](p *parser, name string, to *T, parse func(string) (T, error)) (fault string) {
	text, ok := p.in.Annotations[nginx+name]
	if !ok {
		return ""
	}
	delete(p.unread, nginx+name)
	value, err := parse(strings.TrimSpace(text))
	if err != nil {
		return fmt.Sprintf("annotation %s%s %v", nginx, name, err)
	}
	*to = value
	return ""
}
