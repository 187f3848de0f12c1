package proxy

import (
	"cmp"
	"context"
	"fmt"
	"net/http"
	"net/url"
	"strings"

	"github.com/wherry-k8s/wherry/internal/base/filters"
	"github.com/wherry-k8s/wherry/internal/edge/table"
)

// take carries out a step. One that this version does not know fails the request.
func (s *Server) take(x *exchange, step filters.Step) (pass bool) {
	switch {
	case step.Deadline > 0:
		ctx, cancel := context.WithTimeoutCause(x.req.Context(), step.Deadline, errPodHung)
		x.req, x.onEnd = x.req.WithContext(ctx), append(x.onEnd, cancel)
	case step.RequestHeaders != nil:
		editHeaders(x.req.Header, step.RequestHeaders)
	case step.ResponseHeaders != nil:
		x.onAnswer = append(x.onAnswer, func(header http.Header) { editHeaders(header, step.ResponseHeaders) })
	case step.Mirror != nil:
		s.mirror(x, step.Mirror)
	case step.CORS != nil:
		return allowAsked(x, step.CORS)
	case step.Rewrite != nil:
		return x.rewriteTo(step.Rewrite)
	case step.Redirect != nil:
		x.redirectTo(step.Redirect)
		return false
	default:
		x.refuse(cmp.Or(step.Fail, http.StatusInternalServerError))
		return false
	}
	return true
}

func editHeaders(header http.Header, edit *filters.HeaderEdit) {
	for _, h := range edit.Set {
		header.Set(h.Name, h.Value)
	}
	for _, h := range edit.Add {
		header.Add(h.Name, h.Value)
	}
	for _, name := range edit.Remove {
		header[http.CanonicalHeaderKey(name)] = nil // An empty entry also keeps net/http from making one up.
	}
}

func (x *exchange) rewriteTo(to *filters.Relocation) bool {
	path, ok := x.relocatedPath(to)
	if !ok {
		x.refuse(http.StatusBadRequest)
		return false
	}
	x.path, x.req.Host = path, cmp.Or(to.Host, x.req.Host)
	return true
}

func (x *exchange) redirectTo(to *filters.Relocation) {
	path, ok := x.relocatedPath(to)
	if !ok {
		x.refuse(http.StatusBadRequest)
		return
	}
	usual := map[string]uint16{"http": table.HTTPPort, "https": table.HTTPSPort}
	scheme, host := cmp.Or(to.Scheme, x.scheme()), cmp.Or(to.Host, x.hostForURL())
	port := cmp.Or(to.Port, usual[to.Scheme])
	if port == 0 && x.secure == x.entrance.TLS { // Otherwise a proxy ended the TLS, on a port that is not known.
		port = x.entrance.Port
	}
	if port != 0 && port != usual[scheme] {
		host = fmt.Sprintf("%s:%d", host, port)
	}
	x.path = path
	x.redirect(to.Status, scheme+"://"+host+x.requestURI())
}

// relocatedPath keeps the client's own bytes for all that follows a prefix. It refuses
// a path in which an escaped slash ends the prefix, or would lead out of its replacement.
func (x *exchange) relocatedPath(to *filters.Relocation) (_ requestPath, ok bool) {
	if to.Path == "" {
		return x.path, true
	}
	sent := strings.ReplaceAll(escapeForbidden(to.Path), "?", "%3F")
	if to.OfPrefix {
		rest := x.path.sent
		for segment := range strings.SplitSeq(strings.TrimPrefix(x.route.Path, "/"), "/") {
			if segment == "" {
				continue
			}
			rest = strings.TrimLeft(rest, "/")
			written, _, _ := strings.Cut(rest, "/")
			if plain, _ := url.PathUnescape(written); plain != segment {
				return requestPath{}, false
			}
			rest = rest[len(written):]
		}
		sent = cmp.Or(strings.TrimSuffix(sent, "/")+rest, "/")
	}
	decoded, err := url.PathUnescape(sent)
	decoded = mergeSlashes(decoded)
	return requestPath{sent: sent, decoded: decoded, resolved: decoded}, err == nil && resolveDots(decoded) == decoded
}
