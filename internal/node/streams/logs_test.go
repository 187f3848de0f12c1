package streams

import (
	"net/http"
	"net/url"
	"testing"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/utils/ptr"
)

// FuzzLogOptions checks that options are either within their bounds or refused as the client's fault.
func FuzzLogOptions(f *testing.F) {
	f.Add("tailLines=0&limitBytes=1&sinceSeconds=1&follow")
	f.Add("sinceTime=2026-01-02T03:04:05Z&sinceSeconds=-1&tailLines=x")
	f.Fuzz(func(t *testing.T, query string) {
		switch o, err := logOptions(&http.Request{URL: &url.URL{RawQuery: query}}, "p"); {
		case apierrors.IsBadRequest(err), apierrors.IsInvalid(err):
		case err != nil:
			t.Errorf("%q: %v", query, err)
		case ptr.Deref(o.TailLines, 0) < 0, ptr.Deref(o.LimitBytes, 1) < 1, ptr.Deref(o.SinceSeconds, 1) < 1,
			o.SinceSeconds != nil && o.SinceTime != nil:
			t.Errorf("%q is accepted", query)
		}
	})
}
