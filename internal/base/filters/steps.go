package filters

import "time"

// A Step is one thing that is done to a request. Only one of its fields is set.
type Step struct {
	// Fail answers with that status.
	Fail int `json:",omitempty"`
	// Deadline is how long the whole of the request and its answer may take.
	Deadline        time.Duration `json:",omitempty"`
	RequestHeaders  *HeaderEdit   `json:",omitempty"`
	ResponseHeaders *HeaderEdit   `json:",omitempty"`
	Redirect        *Relocation   `json:",omitempty"`
	Rewrite         *Relocation   `json:",omitempty"`
	Mirror          *Mirror       `json:",omitempty"`
	// CORS differs from Set's: a wildcard in an origin is any number of labels, and
	// "*" for the origins, methods or headers allows whatever is asked for.
	CORS *CORS `json:",omitempty"`
}

// HeaderEdit changes headers, in the order of its fields.
type HeaderEdit struct {
	Set, Add []Header `json:",omitempty"`
	Remove   []string `json:",omitempty"`
}

// Header is a name and its value.
type Header struct{ Name, Value string }

// Relocation replaces parts of a request's URL. What is empty stays as it is.
type Relocation struct {
	// Status, Scheme and Port are only for a redirect.
	Status int    `json:",omitempty"`
	Scheme string `json:",omitempty"`
	Port   uint16 `json:",omitempty"`

	Host string `json:",omitempty"`
	// Path replaces the whole path, or with OfPrefix the part that the route matched.
	Path     string `json:",omitempty"`
	OfPrefix bool   `json:",omitempty"`
}

// Mirror sends a backend a copy of a share of the requests, from 0 to 1, and ignores its answers.
type Mirror struct {
	Backend string
	Share   float64
}

// Condition is what a request needs, besides its host and path, to match a rule.
type Condition struct {
	Method         string       `json:",omitempty"`
	Headers, Query []ValueMatch `json:",omitempty"`
}

// ValueMatch asks for a header or a parameter that equals Value, or with Pattern matches it as a regular expression.
type ValueMatch struct {
	Name, Value string
	Pattern     bool `json:",omitempty"`
}
