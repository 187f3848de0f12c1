package proxy

import (
	"maps"
	"net/http"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/wherry-k8s/wherry/internal/base/filters"
)

var oneLabel = regexp.MustCompile(`^[a-z0-9-]+$`)

// allowOrigin is CORS as ingress-nginx has it. It replaces the pod's CORS headers, and answers the preflight of an origin that is allowed.
func allowOrigin(x *exchange, c *filters.CORS) bool {
	origin := x.req.Header.Get("Origin")
	switch {
	case slices.Contains(c.Origins, "*"):
		origin = "*" // To echo it would give every site the visitor's cookies.
	case !slices.ContainsFunc(c.Origins, func(allowed string) bool { return matchesOrigin(allowed, strings.ToLower(origin)) }):
		origin = ""
	}
	x.onAnswer = append(x.onAnswer, func(header http.Header) {
		maps.DeleteFunc(header, func(name string, _ []string) bool { return strings.HasPrefix(name, "Access-Control-Allow-") })
		if origin != "*" {
			header.Add("Vary", "Origin")
		}
		if origin == "" {
			return
		}
		header.Set("Access-Control-Allow-Origin", origin)
		header.Set("Access-Control-Allow-Methods", c.Methods)
		header.Set("Access-Control-Allow-Headers", c.Headers)
		header.Set("Access-Control-Max-Age", strconv.Itoa(int(c.MaxAge.Seconds())))
		if c.Credentials {
			header.Set("Access-Control-Allow-Credentials", "true")
		}
		if c.Expose != "" {
			header.Set("Access-Control-Expose-Headers", c.Expose)
		}
	})
	if origin == "" || x.req.Method != http.MethodOptions || x.req.Header["Access-Control-Request-Method"] == nil {
		return true
	}
	x.begin(http.StatusNoContent)
	x.w.WriteHeader(http.StatusNoContent)
	return false
}

func matchesOrigin(allowed, origin string) bool {
	return fitsOrigin(allowed, origin, oneLabel.MatchString)
}

// allowAsked is CORS as the Gateway API has it. It replaces the pod's CORS headers, and answers every preflight.
func allowAsked(x *exchange, c *filters.CORS) bool {
	asked := x.req.Header
	origin := asked.Get("Origin")
	preflight := origin != "" && x.req.Method == http.MethodOptions && asked["Access-Control-Request-Method"] != nil
	own := map[string]string{}
	if origin != "" && slices.ContainsFunc(c.Origins, func(allowed string) bool { return coversOrigin(allowed, strings.ToLower(origin)) }) {
		own["Allow-Origin"], own["Expose-Headers"] = origin, c.Expose
		if c.Credentials {
			own["Allow-Credentials"] = "true"
		}
		if preflight {
			own["Allow-Methods"], own["Allow-Headers"], own["Max-Age"] = c.Methods, c.Headers, strconv.Itoa(int(c.MaxAge.Seconds()))
		}
		// With credentials, a browser takes "*" for a name.
		if own["Allow-Methods"] == "*" {
			own["Allow-Methods"] = asked.Get("Access-Control-Request-Method")
		}
		if own["Allow-Headers"] == "*" {
			own["Allow-Headers"] = strings.Join(asked["Access-Control-Request-Headers"], ", ")
		}
	}
	x.onAnswer = append(x.onAnswer, func(header http.Header) {
		maps.DeleteFunc(header, func(name string, _ []string) bool { return strings.HasPrefix(name, "Access-Control-") })
		header.Add("Vary", "Origin")
		for name, value := range own {
			if value != "" {
				header.Set("Access-Control-"+name, value)
			}
		}
	})
	if preflight {
		x.begin(http.StatusNoContent)
		x.w.WriteHeader(http.StatusNoContent)
	}
	return !preflight
}

func coversOrigin(allowed, origin string) bool {
	areLabels := func(text string) bool { return text != "" && !strings.ContainsAny(text, ":/") }
	return allowed == "*" || fitsOrigin(allowed, origin, areLabels)
}

// fitsOrigin reports whether origin is the allowed one, in which a "*" stands for any text that wildcard accepts.
func fitsOrigin(allowed, origin string, wildcard func(string) bool) bool {
	before, after, wild := strings.Cut(allowed, "*")
	if !wild {
		return allowed == origin
	}
	rest, sameScheme := strings.CutPrefix(origin, before)
	text, under := strings.CutSuffix(rest, after)
	return sameScheme && under && wildcard(text)
}
