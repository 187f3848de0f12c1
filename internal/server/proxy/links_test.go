package proxy

import (
	"io"
	"strings"
	"testing"
	"testing/iotest"
)

var podLinks = links{prefix: "/api/v1/namespaces/n/pods/p/proxy", target: "10.0.0.2:80", requested: "api:6443"}

func rewritten(t *testing.T, source io.Reader) string {
	out, err := io.ReadAll(podLinks.newPage(source))
	if err != nil {
		t.Fatal(err)
	}
	return string(out)
}

func TestAPagePassesWholeAfterATokenThatIsTooLong(t *testing.T) {
	const link = `<a href="/x">`
	long := strings.Repeat("x", 3*maxTokenBytes)
	for _, rest := range []string{long + link, "<script>" + long + "</script>" + link, `<img alt="` + long + `">` + link, "<!--" + long} {
		if got := rewritten(t, strings.NewReader(link+rest)); got != `<a href="`+podLinks.prefix+`/x">`+rest {
			t.Errorf("%.30s... of %d bytes became %.80s... of %d", rest, len(rest), got, len(got))
		}
	}
}

func TestALinkCannotClimbOutOfTheProxy(t *testing.T) {
	if got, want := podLinks.rewrite("/../../../secrets/"), podLinks.prefix+"/secrets/"; got != want {
		t.Errorf("got %s, want %s", got, want)
	}
}

// However a page arrives, it comes out the same, and unchanged unless it has a link to rewrite.
func FuzzPage(f *testing.F) {
	for _, seed := range []string{
		`<A HREF=/a?b&amp;c>x</A>`, `<P Class=x>&amp;<img src="//10.0.0.2:80/"/>`,
		`<script>"<a href=/x>"</script><a href='`, "<!-- \r\n\x00",
	} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, source string) {
		got := rewritten(t, strings.NewReader(source))
		if got != source && !strings.Contains(got, podLinks.prefix) {
			t.Errorf("%q became %q", source, got)
		}
		if slowly := rewritten(t, iotest.OneByteReader(strings.NewReader(source))); slowly != got {
			t.Errorf("%q became %q, but %q when it came slowly", source, got, slowly)
		}
	})
}

// FuzzCleanPath checks that a path which a client or a page gives cannot climb out of its prefix.
func FuzzCleanPath(f *testing.F) {
	for _, seed := range []string{"", "/../a/", "a//b/./..", "//host/.."} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, given string) {
		clean := CleanPath(given)
		if clean[0] != '/' || strings.Contains(clean+"/", "/../") || strings.Contains(clean, "//") || CleanPath(clean) != clean {
			t.Errorf("%q became %q", given, clean)
		}
	})
}
