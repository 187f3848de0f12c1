package annotations

import (
	"cmp"
	"fmt"
	"net/http"
	"regexp"
	"strings"

	networkingv1 "k8s.io/api/networking/v1"
	"k8s.io/utils/ptr"

	"github.com/wherry-k8s/wherry/internal/base/filters"
	"github.com/wherry-k8s/wherry/internal/objects"
)

// operators leaves out the dot, which plain paths have too.
const operators = `\*+?()[]{}|^$`

// Place is the requests that a route is for. With no flag and no Expression, Path is a prefix.
type Place struct {
	Host, Path string
	Exact      bool
	// Rest takes whatever no other route of the host does.
	Rest bool
	// Expression is a regular expression in Go's syntax. Stem is what all of its paths begin with.
	Expression, Stem string
}

// Route is what becomes of a place's requests.
type Route struct {
	Place
	Backend  networkingv1.IngressBackend
	Rewrite  filters.Template
	Redirect *filters.Redirect
	Refuse   bool
}

// readRouting reads where requests go. It comes last, since it asks whether any other annotation was read.
func (p *parser) readRouting() {
	p.regex = p.has("use-regex") // A garbled one must not turn patterns into paths that match nothing.
	need(p, "use-regex", &p.regex, boolean)
	if p.in.Annotations[nginx+"rewrite-target"] == "" {
		delete(p.unread, nginx+"rewrite-target")
	} else {
		need(p, "rewrite-target", &p.rewrite, template)
	}
	read(p, "app-root", &p.appRoot, location)
	read(p, "from-to-www-redirect", &p.WWW, boolean)
	read(p, "preserve-trailing-slash", new(bool), boolean) // It always is.
	var prefix string
	read(p, "x-forwarded-prefix", &prefix, line)
	if prefix != "" {
		p.Filters.Headers = map[string]string{"X-Forwarded-Prefix": prefix}
	}
	p.readRedirect("permanent-redirect", http.StatusMovedPermanently)
	p.readRedirect("temporal-redirect", http.StatusFound)

	redirect, force := true, false
	need(p, "ssl-redirect", &redirect, boolean)
	need(p, "force-ssl-redirect", &force, boolean)
	switch {
	case force:
		p.HTTPS = Always
	case !redirect:
		p.HTTPS = Never
	case p.has("ssl-redirect"):
		p.HTTPS = WithTLS
	case len(p.unread) < len(p.in.Annotations):
		p.HTTPS = WithCertificate // It was written for ingress-nginx, whose default that is.
	}

	p.canary = p.has("canary")
	read(p, "canary", &p.canary, boolean)
}

func (p *parser) readRedirect(name string, status int) {
	r := &filters.Redirect{Status: status}
	read(p, name, &r.Location, location)
	if r.Location != "" {
		read(p, name+"-code", &r.Status, between(http.StatusMultipleChoices, http.StatusPermanentRedirect))
		p.redirect = r
	}
}

func (p *parser) addRoutes() {
	if p.canary {
		// It leaves its protection to the main Ingress, so it cannot be served alone.
		p.Faults = append(p.Faults, "annotation "+nginx+"canary is not supported, so this Ingress gets no requests")
		return
	}
	if to := p.in.Spec.DefaultBackend; to != nil {
		p.Default = &Route{Place: Place{Rest: true}, Backend: *to, Redirect: p.redirect}
	}
	for _, rule := range p.in.Spec.Rules {
		if p.appRoot != "" && p.appRoot != "/" {
			redirect := &filters.Redirect{Status: http.StatusFound, Location: p.appRoot}
			p.Routes = append(p.Routes, Route{Place: Place{Host: rule.Host, Path: "/", Exact: true}, Redirect: redirect})
		}
		for _, path := range ptr.Deref(rule.HTTP, networkingv1.HTTPIngressRuleValue{}).Paths {
			p.addPath(rule.Host, path)
		}
		if p.Default != nil {
			rest := *p.Default
			rest.Host = rule.Host
			p.Routes = append(p.Routes, rest)
		}
	}
}

func (p *parser) addPath(host string, path networkingv1.HTTPIngressPath) {
	text := cmp.Or(path.Path, "/")
	r := Route{Place: Place{Host: host, Path: text}, Backend: path.Backend, Redirect: p.redirect}
	switch {
	case isURL(p.rewrite):
		r.Redirect = cmp.Or(r.Redirect, &filters.Redirect{Status: http.StatusFound, Location: p.rewrite})
	case string(p.rewrite) != text: // A target that equals the path changes nothing.
		r.Rewrite = p.rewrite
	}
	exact, plain := ptr.Deref(path.PathType, "") == networkingv1.PathTypeExact, !strings.ContainsAny(text, operators)
	regex := (p.regex || p.rewrite != "" && string(p.rewrite) != text) && (!exact || !plain)
	if !regex {
		literal := r
		literal.Exact = exact
		if !exact {
			literal.Path = strings.TrimRight(text, "/")
		}
		p.Routes = append(p.Routes, literal)
	}
	// Its controller may have read a protected path as a pattern without being told to.
	if regex || !plain && p.Filters.Guards() {
		p.addPattern(r, exact)
	}
}

func (p *parser) addPattern(r Route, exact bool) {
	// With the flag s, an escaped newline cannot lead a path past a pattern.
	r.Stem, r.Expression = stem(r.Path), `(?is)^(?:`+r.Path+`)`
	if exact {
		r.Expression += `$`
	}
	err := objects.CheckPattern(r.Path)
	if err == nil {
		err = p.patterns.Add(r.Expression)
	}
	switch {
	case err == nil:
	case p.Filters.Guards():
		p.Faults = append(p.Faults, fmt.Sprintf("path %.200q %v, so every path that starts with %.200q is refused", r.Path, err, r.Stem))
		r.Expression, r.Refuse = `(?i)^`+regexp.QuoteMeta(r.Stem), true
	default:
		p.Faults = append(p.Faults, fmt.Sprintf("path %.200q %v, so it is not served", r.Path, err))
		return
	}
	p.Routes = append(p.Routes, r)
}

// stem returns text with which every match of a pattern begins. Of one that
// Go cannot parse, that is what precedes its first operator, unless it may have alternatives.
func stem(pattern string) string {
	if objects.CheckPattern(pattern) == nil {
		prefix, _ := regexp.MustCompile(pattern).LiteralPrefix()
		return prefix
	}
	depth := 0
	for _, c := range pattern {
		depth += map[rune]int{'(': 1, ')': -1}[c]
		if c == '|' && (depth <= 0 || strings.ContainsAny(pattern, `\[`)) {
			return ""
		}
	}
	end := strings.IndexAny(pattern+".", operators+".")
	if end > 0 && end < len(pattern) && strings.Contains(`*?{\`, pattern[end:end+1]) {
		end-- // What precedes may be optional.
	}
	return strings.ToValidUTF8(pattern[:min(end, objects.MaxPattern)], "")
}
