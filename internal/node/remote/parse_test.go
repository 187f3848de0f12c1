package remote

import (
	"net/url"
	"testing"
)

// What is taken for a server's URL names a host and a port, and nothing else. Nothing is sent.
func FuzzHostOf(f *testing.F) {
	for _, seed := range []string{"https://a.test", "https://[::1]:6443/", "https://u@a.test", "https://a.test/x", "http://a.test"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, server string) {
		host, err := hostOf(server)
		if err != nil {
			return
		}
		u, err := url.Parse("https://" + host + "/path")
		if err == nil && (u.Path != "/path" || u.User != nil || u.Port() == "") {
			t.Errorf("%q leads to %q", server, u)
		}
	})
}
