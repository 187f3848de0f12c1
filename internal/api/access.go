package api

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/base64"
	"fmt"
	"net"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"sync"
	"time"

	authenticationv1 "k8s.io/api/authentication/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apiserver/pkg/authentication/serviceaccount"
	"k8s.io/apiserver/pkg/authentication/user"
	"k8s.io/apiserver/pkg/authorization/authorizer"

	"github.com/wherry-k8s/wherry/internal/base/conns"
)

// peer is whom a connection's client certificate names. It is verified once.
type peer struct {
	once sync.Once
	user user.Info // nil if the certificate is not trusted
	// forwarded marks a client that came through another server.
	forwarded bool
}

// A forwarded request gets the peer of its client, and keeps the connection that it came by.
type (
	peerKey struct{}
	connKey struct{}
)

func withPeer(ctx context.Context, conn net.Conn) context.Context {
	if secure, ok := conn.(*tls.Conn); ok {
		conn = secure.NetConn()
	}
	return context.WithValue(context.WithValue(ctx, connKey{}, conn), peerKey{}, &peer{})
}

func (c *Call) forwarded() bool { return c.Context().Value(peerKey{}).(*peer).forwarded }

func (c *Call) anonymous() bool { return c.User.GetName() == user.Anonymous }

// trustConnection has a known user's connection outlast anonymous ones, here or on the server that forwards it.
func (c *Call) trustConnection() {
	switch {
	case c.anonymous():
	case c.forwarded():
		c.Writer.Header().Set(AuthenticatedHeader, "true")
	default:
		conns.From(c.Context()).Trust()
	}
}

func (s *Server) authenticate(r *http.Request) (user.Info, error) {
	presented := r.TLS != nil && len(r.TLS.PeerCertificates) > 0
	if presented {
		chain, p := r.TLS.PeerCertificates, r.Context().Value(peerKey{}).(*peer)
		p.once.Do(func() { p.user = s.certificateUser(chain) })
		if p.user != nil && time.Now().Before(chain[0].NotAfter) {
			return p.user, nil
		}
	}
	if token := bearerToken(r); token != "" {
		if u, _, err := s.Tokens.Verify(s.store.Durable(), token, nil); err == nil {
			return u, nil
		}
		presented = true
	}
	if presented {
		return nil, apierrors.NewUnauthorized("Unauthorized")
	}
	return &user.DefaultInfo{Name: user.Anonymous, Groups: []string{user.AllUnauthenticated}}, nil
}

func (s *Server) certificateUser(chain []*x509.Certificate) user.Info {
	opts := x509.VerifyOptions{
		Roots:         s.ClientCAs,
		Intermediates: x509.NewCertPool(),
		KeyUsages:     []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth},
	}
	for _, cert := range chain[1:] {
		opts.Intermediates.AddCert(cert)
	}
	subject := chain[0].Subject
	if _, err := chain[0].Verify(opts); err != nil || subject.CommonName == "" {
		return nil
	}
	return &user.DefaultInfo{Name: subject.CommonName, Groups: slices.Concat(subject.Organization, []string{user.AllAuthenticated})}
}

// TokenProtocol begins a WebSocket subprotocol that holds a bearer token.
const TokenProtocol = "base64url.bearer.authorization.k8s.io."

// bearerToken takes the token out of the request, so that no proxy passes it on.
// Browsers, which cannot set headers on a WebSocket, send it as a subprotocol.
func bearerToken(r *http.Request) (token string) {
	if scheme, rest, _ := strings.Cut(r.Header.Get("Authorization"), " "); strings.EqualFold(scheme, "bearer") {
		r.Header.Del("Authorization")
		return strings.TrimSpace(rest)
	}
	const header = "Sec-Websocket-Protocol"
	var others []string
	for protocol := range strings.SplitSeq(strings.Join(r.Header[header], ","), ",") {
		if encoded, ok := strings.CutPrefix(strings.TrimSpace(protocol), TokenProtocol); ok {
			decoded, _ := base64.RawURLEncoding.DecodeString(encoded) // garbage fails verification
			token = string(decoded)
		} else {
			others = append(others, protocol)
		}
	}
	if token != "" {
		r.Header.Set(header, strings.Join(others, ","))
	}
	return token
}

// impersonate replaces the call's user with the one that its headers ask for, if
// the caller may take on each part of that identity.
func (s *Server) impersonate(c *Call) error {
	header := c.Request.Header
	as := &user.DefaultInfo{
		Name:   header.Get(authenticationv1.ImpersonateUserHeader),
		UID:    header.Get(authenticationv1.ImpersonateUIDHeader),
		Groups: slices.Clone(header[authenticationv1.ImpersonateGroupHeader]),
	}
	for name, values := range header {
		if key, ok := strings.CutPrefix(name, authenticationv1.ImpersonateUserExtraHeaderPrefix); ok {
			key = strings.ToLower(key)
			if unescaped, err := url.PathUnescape(key); err == nil {
				key = unescaped
			}
			if as.Extra == nil {
				as.Extra = map[string][]string{}
			}
			as.Extra[key] = values
		}
	}
	if as.Name == "" {
		if as.UID != "" || as.Groups != nil || as.Extra != nil {
			return apierrors.NewBadRequest("requested groups, a UID or extra fields without impersonating a user")
		}
		return nil
	}

	parts := []authorizer.AttributesRecord{{Resource: "users", Name: as.Name}}
	for _, group := range as.Groups {
		parts = append(parts, authorizer.AttributesRecord{Resource: "groups", Name: group})
	}
	if as.UID != "" {
		parts = append(parts, authorizer.AttributesRecord{APIGroup: authenticationv1.GroupName, Resource: "uids", Name: as.UID})
	}
	for key, values := range as.Extra {
		for _, value := range values {
			parts = append(parts, authorizer.AttributesRecord{
				APIGroup: authenticationv1.GroupName, Resource: "userextras", Subresource: key, Name: value,
			})
		}
	}
	if namespace, name, err := serviceaccount.SplitUsername(as.Name); err == nil {
		parts[0] = authorizer.AttributesRecord{Resource: "serviceaccounts", Namespace: namespace, Name: name}
		if as.Groups == nil {
			as.Groups = serviceaccount.MakeGroupNames(namespace)
		}
	}
	for _, part := range parts {
		part.User, part.Verb, part.ResourceRequest = c.User, "impersonate", true
		if err := s.authorize(part); err != nil {
			return err
		}
	}

	switch {
	case slices.Contains(as.Groups, user.AllUnauthenticated):
	case as.Name == user.Anonymous:
		as.Groups = append(as.Groups, user.AllUnauthenticated)
	case !slices.Contains(as.Groups, user.AllAuthenticated):
		as.Groups = append(as.Groups, user.AllAuthenticated)
	}
	c.User = as
	return nil
}

// Authorize checks that the call's user may use verb on what the call addresses.
func (c *Call) Authorize(verb string) error {
	info := c.Info
	a := authorizer.AttributesRecord{
		User: c.User, Verb: verb, Path: info.Path, ResourceRequest: info.IsResourceRequest,
		APIGroup: info.APIGroup, APIVersion: info.APIVersion, Resource: info.Resource, Subresource: info.Subresource,
		Namespace: info.Namespace, Name: info.Name,
	}
	if info.FieldSelector != "" {
		if selector, err := fields.ParseSelector(info.FieldSelector); err == nil {
			a.FieldSelectorRequirements = selector.Requirements()
		}
	}
	err := c.server.authorize(a)
	if c.OnAuthorize != nil {
		c.OnAuthorize(a, err == nil)
	}
	return err
}

func (s *Server) authorize(a authorizer.AttributesRecord) error {
	allowed, reason := s.Authorize(s.store.Durable(), a)
	if allowed {
		return nil
	}
	what := fmt.Sprintf("path %q", a.Path)
	if a.ResourceRequest {
		where := "at the cluster scope"
		if a.Namespace != "" {
			where = fmt.Sprintf("in the namespace %q", a.Namespace)
		}
		what = fmt.Sprintf("resource %q in API group %q %s", strings.TrimSuffix(a.Resource+"/"+a.Subresource, "/"), a.APIGroup, where)
	}
	if reason != "" {
		what += ": " + reason
	}
	return apierrors.NewForbidden(schema.GroupResource{Group: a.APIGroup, Resource: a.Resource}, a.Name,
		fmt.Errorf("User %q cannot %s %s", a.User.GetName(), a.Verb, what))
}
