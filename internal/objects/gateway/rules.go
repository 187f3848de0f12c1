package gateway

import (
	"cmp"
	"fmt"
	"math"
	"net/http"
	"net/url"
	"regexp"
	"slices"
	"strings"
	"time"

	"k8s.io/utils/ptr"
	gatewayv1 "sigs.k8s.io/gateway-api/apis/v1"

	"github.com/wherry-k8s/wherry/internal/base/filters"
	"github.com/wherry-k8s/wherry/internal/objects"
)

// Rule is one of a route's, of either kind.
type Rule struct {
	Matches []Match
	Steps   []Step
	// Patience is how long a pod may be silent, if the rule has a say in that.
	Patience time.Duration
	// Shares has at least one.
	Shares []Share

	invalid bool
}

// Match is one way in which a request comes to a rule.
type Match struct {
	// Path is a prefix with no slash at its end, unless it is Exact or a Pattern.
	Path           string
	Exact, Pattern bool
	filters.Condition
	// Rank puts the match ahead of those with a lesser one, as slices.Compare has it.
	Rank []int
}

// Share is a part of a rule's requests. Without a Backend, its steps answer them.
type Share struct {
	Weight  int
	Backend *Backend
	Steps   []Step
}

type ruleReader struct {
	*resolver
	route *Route
	rule  *Rule
	index int
	// patterns are those of the whole route.
	patterns *objects.Patterns
}

func readRules[T any](r *resolver, route *Route, from []T, read func(*ruleReader, T)) (rules []*Rule) {
	var patterns objects.Patterns
	for i, written := range from {
		reader := &ruleReader{r, route, &Rule{}, i, &patterns}
		read(reader, written)
		rule := reader.rule
		if rule.invalid {
			rule.Steps, rule.Shares = nil, nil
		}
		rule.Shares = slices.DeleteFunc(rule.Shares, func(s Share) bool { return s.Weight <= 0 })
		if len(rule.Shares) == 0 {
			rule.Shares = []Share{{Weight: 1, Steps: []Step{reader.failure()}}}
		}
		rules = append(rules, rule)
	}
	return rules
}

// failure answers for what cannot be served. A gRPC client takes 503 for UNAVAILABLE.
func (r *ruleReader) failure() Step {
	if r.route.Kind == grpcKind {
		return Step{Step: filters.Step{Fail: http.StatusServiceUnavailable}}
	}
	return Step{Step: filters.Step{Fail: http.StatusInternalServerError}}
}

// refuse makes the rule fail the requests that it matches. The Gateway API specifies how the message begins.
func (r *ruleReader) refuse(format string, args ...any) {
	r.rule.invalid = true
	r.route.Invalid = cmp.Or(r.route.Invalid,
		fault(gatewayv1.RouteReasonUnsupportedValue, "Dropped Rule %d: %s", r.index, fmt.Sprintf(format, args...)))
}

func (r *ruleReader) readHTTP(from gatewayv1.HTTPRouteRule) {
	matches := from.Matches
	if len(matches) == 0 {
		matches = []gatewayv1.HTTPRouteMatch{{}}
	}
	for _, m := range matches {
		r.addMatch(httpMatch(m))
	}
	if from.Timeouts != nil {
		r.readTimeouts(from.Timeouts)
	}
	if from.Retry != nil || from.SessionPersistence != nil {
		r.refuse("retry and sessionPersistence are not supported")
	}
	r.rule.Steps = append(r.rule.Steps, r.readFilters(from.Filters)...)
	for _, ref := range from.BackendRefs {
		r.addShare(ref.BackendRef, ref.Filters)
	}
}

func (r *ruleReader) readGRPC(from gatewayv1.GRPCRouteRule) {
	matches := from.Matches
	if len(matches) == 0 {
		matches = []gatewayv1.GRPCRouteMatch{{}}
	}
	for _, m := range matches {
		r.addMatch(grpcMatch(m))
	}
	if from.SessionPersistence != nil {
		r.refuse("sessionPersistence is not supported")
	}
	r.rule.Steps = r.readFilters(asHTTPFilters(from.Filters))
	for _, ref := range from.BackendRefs {
		r.addShare(ref.BackendRef, asHTTPFilters(ref.Filters))
	}
}

// readTimeouts takes the shorter of the two, since a request is sent to one backend. Zero means no limit.
func (r *ruleReader) readTimeouts(t *gatewayv1.HTTPRouteTimeouts) {
	const never = time.Duration(math.MaxInt64 / 2)
	for _, written := range []*gatewayv1.Duration{t.Request, t.BackendRequest} {
		if written == nil {
			continue
		}
		limit, err := time.ParseDuration(string(*written))
		if err != nil {
			r.refuse("%v", err)
		}
		r.rule.Patience = min(cmp.Or(r.rule.Patience, never), cmp.Or(limit, never))
	}
	if limit := r.rule.Patience; limit > 0 && limit < never {
		r.rule.Steps = append(r.rule.Steps, Step{Step: filters.Step{Deadline: limit}})
	}
}

// addMatch leaves out one with a bad expression, since nobody can say what that matches.
func (r *ruleReader) addMatch(m Match) {
	var expressions []string
	if m.Pattern {
		expressions = append(expressions, m.Path)
	}
	for _, v := range slices.Concat(m.Headers, m.Query) {
		if v.Pattern {
			expressions = append(expressions, v.Value)
		}
	}
	for _, expression := range expressions {
		if err := r.patterns.Add(expression); err != nil {
			r.refuse("%.200q %v", expression, err)
			return
		}
	}
	r.rule.Matches = append(r.rule.Matches, m)
}

// The first number of a rank.
const (
	byPrefix = iota
	byPattern
	byWholePath
)

func httpMatch(from gatewayv1.HTTPRouteMatch) Match {
	path := ptr.Deref(from.Path, gatewayv1.HTTPPathMatch{})
	m, kind := Match{Path: ptr.Deref(path.Value, "/")}, byPrefix
	switch ptr.Deref(path.Type, gatewayv1.PathMatchPathPrefix) {
	case gatewayv1.PathMatchExact:
		m.Path, m.Exact, kind = unescape(m.Path), true, byWholePath
	case gatewayv1.PathMatchRegularExpression:
		m.Path, m.Pattern, kind = whole(m.Path), true, byPattern
	default:
		m.Path = strings.TrimRight(unescape(m.Path), "/")
	}
	m.Method = text(from.Method, "")
	for _, h := range from.Headers {
		m.Headers = addValue(m.Headers, http.CanonicalHeaderKey(string(h.Name)), h.Value, text(h.Type, ""))
	}
	for _, q := range from.QueryParams {
		m.Query = addValue(m.Query, string(q.Name), q.Value, text(q.Type, ""))
	}
	m.Rank = []int{kind, len(m.Path), min(len(m.Method), 1), len(m.Headers), len(m.Query)}
	return m
}

// grpcMatch matches the path /SERVICE/METHOD.
func grpcMatch(from gatewayv1.GRPCRouteMatch) (m Match) {
	call := ptr.Deref(from.Method, gatewayv1.GRPCMethodMatch{})
	service, method := ptr.Deref(call.Service, ""), ptr.Deref(call.Method, "")
	const anyName = "[^/]+"
	switch {
	case ptr.Deref(call.Type, "") == gatewayv1.GRPCMethodMatchRegularExpression:
		m.Path, m.Pattern = whole(fmt.Sprintf("/(?:%s)/(?:%s)", cmp.Or(service, anyName), cmp.Or(method, anyName))), true
	case service != "" && method != "":
		m.Path, m.Exact = "/"+service+"/"+method, true
	case service != "":
		m.Path = "/" + service
	case method != "":
		m.Path, m.Pattern = whole("/"+anyName+"/"+regexp.QuoteMeta(method)), true
	}
	for _, h := range from.Headers {
		m.Headers = addValue(m.Headers, http.CanonicalHeaderKey(string(h.Name)), h.Value, text(h.Type, ""))
	}
	m.Rank = []int{byPrefix, len(service), len(method), len(m.Headers), 0}
	return m
}

// addValue keeps only the first match for each name.
func addValue(all []filters.ValueMatch, name, value, kind string) []filters.ValueMatch {
	switch {
	case slices.ContainsFunc(all, func(v filters.ValueMatch) bool { return v.Name == name }):
		return all
	case kind == string(gatewayv1.HeaderMatchRegularExpression):
		return append(all, filters.ValueMatch{Name: name, Value: whole(value), Pattern: true})
	}
	return append(all, filters.ValueMatch{Name: name, Value: value})
}

// whole anchors an expression. One that is bad by itself stays bad: "a)|(b" would otherwise escape its anchors.
func whole(expression string) string {
	if objects.CheckPattern(expression) != nil {
		return expression
	}
	return "^(?:" + expression + ")$"
}

// unescape gives a path as the edge matches it.
func unescape(path string) string {
	if plain, err := url.PathUnescape(path); err == nil {
		return plain
	}
	return path
}
