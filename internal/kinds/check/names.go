package check

import (
	"path"
	"strings"

	"k8s.io/apimachinery/pkg/api/validate/content"
	"k8s.io/apimachinery/pkg/util/validation"
)

// A Rule returns what is wrong with a string, which is usually nothing.
//
// The rules in this file are the libraries', behind a scan that accepts the
// common forms without running a regular expression.
type Rule = func(string) []string

// Is checks value against a rule.
func (f Field) Is(value string, rule Rule) {
	for _, msg := range rule(value) {
		f.Invalid(value, msg)
	}
}

// Optional checks value against a rule, unless it is empty.
func (f Field) Optional(value string, rule Rule) {
	if value != "" {
		f.Is(value, rule)
	}
}

// IfSet checks value against a rule, unless it is nil.
func (f Field) IfSet(value *string, rule Rule) {
	if value != nil {
		f.Is(*value, rule)
	}
}

// Require checks that value is present, and then checks it against a rule.
func (f Field) Require(value string, rule Rule) {
	if f.Present(value) {
		f.Is(value, rule)
	}
}

// DNSLabel is the rule for one label of a host name, by RFC 1123.
func DNSLabel(s string) []string {
	if len(s) <= 63 && isLabel(s) {
		return nil
	}
	return validation.IsDNS1123Label(s)
}

// DNSSubdomain is the rule for a host name, by RFC 1123.
func DNSSubdomain(s string) []string {
	if isSubdomain(s) {
		return nil
	}
	return validation.IsDNS1123Subdomain(s)
}

// QualifiedName is the rule for label keys and their like: [prefix/]name.
func QualifiedName(s string) []string {
	prefix, name, ok := strings.Cut(s, "/")
	if ok && isSubdomain(prefix) && isWord(name) || !ok && isWord(s) {
		return nil
	}
	return content.IsLabelKey(s)
}

// LabelValue is the rule for the value of a label.
func LabelValue(s string) []string {
	if s == "" || isWord(s) {
		return nil
	}
	return content.IsLabelValue(s)
}

// ConfigKey is the rule for a key of a ConfigMap or a Secret.
func ConfigKey(s string) []string {
	if isWord(s) {
		return nil
	}
	return validation.IsConfigMapKey(s)
}

// PortName is the rule for the name of a container's port.
func PortName(s string) []string {
	if len(s) <= 15 && isLabel(s) && s[0] >= 'a' && !strings.Contains(s, "--") {
		return nil
	}
	return validation.IsValidPortName(s)
}

// PathSegment is the rule for a name that need only fit in a URL.
func PathSegment(s string) []string { return content.IsPathSegmentName(s) }

func isLabel(s string) bool {
	for i := range len(s) {
		if c := s[i]; !isLowerOrDigit(c) && (c != '-' || i == 0 || i == len(s)-1) {
			return false
		}
	}
	return s != ""
}

func isSubdomain(s string) bool {
	for label := range strings.SplitSeq(s, ".") {
		if !isLabel(label) {
			return false
		}
	}
	return len(s) <= 253
}

// isWord reports whether s is 1 to 63 letters and digits, with -, _ or . within.
func isWord(s string) bool {
	for i := range len(s) {
		c := s[i]
		inner := i > 0 && i < len(s)-1 && (c == '-' || c == '_' || c == '.')
		if !inner && !isLowerOrDigit(c) && (c < 'A' || c > 'Z') {
			return false
		}
	}
	return s != "" && len(s) <= 63
}

func isLowerOrDigit(c byte) bool { return 'a' <= c && c <= 'z' || '0' <= c && c <= '9' }

// NoBacksteps is the rule for a path with no ".." element.
func NoBacksteps(s string) []string {
	for element := range strings.SplitSeq(s, "/") {
		if element == ".." {
			return []string{"must not contain '..'"}
		}
	}
	return nil
}

// DescendingPath is the rule for a path that stays below where it starts.
func DescendingPath(s string) []string {
	if path.IsAbs(s) {
		return append([]string{"must be a relative path"}, NoBacksteps(s)...)
	}
	return NoBacksteps(s)
}

// VolumeFile is the rule for the path of a file that the node writes into a
// volume, where names that start with ".." are the node's own.
func VolumeFile(s string) []string {
	msgs := DescendingPath(s)
	if strings.HasPrefix(s, "..") && !strings.HasPrefix(s, "../") {
		msgs = append(msgs, "must not start with '..'")
	}
	return msgs
}

// SignerName checks the name of a certificate signer: a domain and a path.
func (f Field) SignerName(name string) {
	if !f.Present(name) {
		return
	}
	domain, rest, ok := strings.Cut(name, "/")
	if !ok || strings.Contains(rest, "/") {
		f.Invalid(name, "must be a fully qualified domain and path of the form 'example.com/signer-name'")
		return
	}
	f.MaxBytes(domain, 253)
	f.eachLabel(domain, DNSLabel)
	if !strings.Contains(domain, ".") {
		f.Invalid(domain, "should be a domain with at least two segments separated by dots")
	}
	f.eachLabel(rest, DNSSubdomain)
	f.MaxBytes(name, 571)
}

// eachLabel reports the first dot-separated part of s that breaks the rule.
func (f Field) eachLabel(s string, rule Rule) {
	for label := range strings.SplitSeq(s, ".") {
		msgs := rule(label)
		for _, msg := range msgs {
			f.Invalidf(s, "validating label %q: %s", label, msg)
		}
		if len(msgs) > 0 {
			return
		}
	}
}

// Joined returns a rule that reports all that rule finds as one fault.
func Joined(rule Rule) Rule {
	return func(s string) []string {
		if msgs := rule(s); len(msgs) > 0 {
			return []string{strings.Join(msgs, ";")}
		}
		return nil
	}
}

// PathSegmentName is PathSegment as a kind's rule for names.
func PathSegmentName(name string, prefix bool) []string {
	if prefix {
		return content.IsPathSegmentPrefix(name)
	}
	return PathSegment(name)
}
