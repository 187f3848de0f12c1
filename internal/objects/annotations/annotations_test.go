package annotations

import (
	"regexp"
	"slices"
	"strings"
	"testing"
	"unicode/utf8"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"

	"github.com/wherry-k8s/wherry/internal/objects"
	"github.com/wherry-k8s/wherry/internal/objects/objectstest"
)

func parse(path string, annotations map[string]string) *Settings {
	in := objectstest.Ingress("a", "a.test", networkingv1.PathTypeImplementationSpecific, path, "web")
	in.Annotations = annotations
	return Parse(in)
}

// Nothing is sent: these are only read.
func TestWhereAnAuthURLMayLead(t *testing.T) {
	for want, urls := range map[string]string{
		"loopback, link-local or metadata": `http://127.0.0.1:10250/ http://[::1] http://[::ffff:127.0.0.1] http://0.0.0.0 http://localhost
			http://A.localhost. http://169.254.169.254/ http://[fe80::1] http://[fd00:ec2::254] http://100.100.100.200
			http://[64:ff9b::a9fe:a9fe] http://224.0.0.1`,
		"fixed scheme and host": `http://a.test$request_uri http://$1.test/ http://$host:22/ http://u:p@a.test/ $scheme://a.test http:///a
			http://a.test#b`,
		"must start with": `file:///etc/passwd /auth a.test`,
		"NAME.NAMESPACE":  `http://auth/ http://0.auth.sso.svc.cluster.local http://2130706433`,
		"out of range":    `http://a.test:65536`,
		"does not have":   `http://a.test/$http_x_url`,
		"starts no":       `http://a.test/${ http://a.test/$`,
		"": `https://a.test http://10.0.0.1:81?a http://[2001:db8::1]/ $scheme://$http_host/a
			http://a.b.svc.cluster.local.:81`,
	} {
		for url := range strings.FieldsSeq(urls) {
			s := parse("/", map[string]string{nginx + "auth-url": url})
			if got := strings.Join(s.Refusals, "\n"); !strings.Contains(got, want) || s.Filters.Refuse != (want != "") {
				t.Errorf("%s: got %q, want %q", url, got, want)
			}
		}
	}
}

func TestRegularExpressionsHaveABoundTogether(t *testing.T) {
	for guarded, wantRefusing := range map[bool]int{false: 0, true: 20} {
		in := objectstest.Ingress("a", "a.test", networkingv1.PathTypeImplementationSpecific, "/a{990}", "web")
		in.Annotations = map[string]string{nginx + "use-regex": "true"}
		if guarded {
			in.Annotations[nginx+"auth-url"] = "https://sso.test"
		}
		rule := in.Spec.Rules[0].HTTP
		rule.Paths = slices.Repeat(rule.Paths, 120)
		s, served, refusing := Parse(in), 0, 0
		for _, r := range s.Routes {
			if r.Refuse {
				refusing++
			} else {
				served++
			}
		}
		if served != 100 || refusing != wantRefusing || !strings.Contains(strings.Join(s.Faults, "\n"), "past 100000 steps in all") {
			t.Errorf("guarded %t: %d paths are served and %d refuse: %q", guarded, served, refusing, s.Faults)
		}
	}
}

func FuzzProtectionIsGivenOrRefused(f *testing.F) {
	for _, value := range []string{"", "basic", "10.0.0.0/8", "http://a.test/$1", "a\r\nb", "${", "false"} {
		f.Add("/a(.*)", value)
	}
	f.Add("/(?!a)", "a")
	f.Fuzz(func(t *testing.T, path, value string) {
		for _, name := range []string{"auth-url", "auth-type", "auth-secret", "whitelist-source-range", "allowlist-source-range"} {
			s := parse(path, map[string]string{nginx + name: value, nginx + "rewrite-target": value})
			if !s.Filters.Guards() || len(s.Routes) == 0 {
				t.Errorf("%s is dropped: %+v", name, s)
			}
			for _, r := range s.Routes {
				if _, err := regexp.Compile(r.Expression); err != nil || strings.ContainsAny(string(r.Rewrite), "\r\n ") {
					t.Errorf("the route is %+v: %v", r, err)
				}
			}
		}
	})
}

func FuzzStem(f *testing.F) {
	for _, c := range [][2]string{
		{"/a|/b", "/b"}, {"/ab?", "/a"}, {"/a(/|$)", "/a"}, {"/a[(]|/b", "/b"}, {`/a\(|/b`, "/b"}, {"/a.c", "/abc"}, {"/a[](]|/b", "/b"},
		{`/a\Q(\E|/b`, "/b"}, {"/a[[:alpha:](]|/b", "/b"},
	} {
		f.Add(c[0], c[1])
	}
	f.Fuzz(func(t *testing.T, pattern, path string) {
		re, err := regexp.Compile("^(?:" + pattern + ")")
		if objects.CheckPattern(pattern) != nil || err != nil || !re.MatchString(path) || !utf8.ValidString(path) {
			return
		}
		for _, variant := range []string{pattern, pattern + "(?!a)"} { // Go cannot parse the second.
			if !strings.HasPrefix(path, stem(variant)) {
				t.Errorf("%q matches %q, which does not start with %q", variant, path, stem(variant))
			}
		}
	})
}

// Nodes are sent a Secret that is accepted, so it must have a hash for each user. An error goes into events, so it quotes no line.
func FuzzUsers(f *testing.F) {
	const hash = "{SHA}W6ph5Mm5Pz8GgiULbPgzG37mj9g="
	for _, seed := range []string{"", "ann:" + hash + ":note\r\n# bob\n", ":" + hash, "ann:plain", "ann:" + hash + "\nbob"} {
		f.Add(seed)
	}
	fixed := regexp.MustCompile(`^the password Secret "s" (has [^"]+|needs [^"]+)("auth"[^"]*)?$`)
	f.Fuzz(func(t *testing.T, file string) {
		users, err := (&Passwords{Secret: "s"}).Users(&corev1.Secret{Data: map[string][]byte{passwordFile: []byte(file)}})
		if (err == nil) != (len(users) > 0) || err != nil && !fixed.MatchString(err.Error()) {
			t.Errorf("%q gives %q and %v", file, users, err)
		}
		for user, hash := range users {
			if user == "" || !strings.Contains(file, user+":"+hash) || !strings.ContainsAny(hash[:1], "${") {
				t.Errorf("%q gives %q the hash %q", file, user, hash)
			}
		}
	})
}
