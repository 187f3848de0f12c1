package proxy

import (
	"bytes"
	"compress/flate"
	"compress/gzip"
	"errors"
	"io"
	"mime"
	"net/http"
	"net/url"
	"path"
	"slices"
	"strings"

	"golang.org/x/net/html"

	"github.com/wherry-k8s/wherry/internal/base/conns"
)

// maxTokenBytes bounds one tag, or one run of text. From a longer one on, a page passes as it is.
const maxTokenBytes = 256 << 10

// links leads a target's links to itself through the proxy.
type links struct {
	prefix string
	// A target may call itself by its own address, or by the host that the client requested.
	target, requested string
}

// rewrite leaves alone a link that is relative, leads elsewhere, or is no URL.
func (l links) rewrite(link string) string {
	u, err := url.Parse(link)
	if err != nil || !strings.HasPrefix(u.Path, "/") || u.Host != "" && u.Host != l.target && u.Host != l.requested {
		return link
	}
	if u.Host != l.requested {
		u.Scheme, u.User, u.Host = "", nil, ""
	}
	if !strings.HasPrefix(u.Path, l.prefix) {
		u.Path = l.prefix + CleanPath(u.Path)
	}
	return u.String()
}

// CleanPath returns the shortest absolute form of a path, but keeps a slash at its end.
func CleanPath(p string) string {
	clean := path.Clean("/" + p)
	if clean != "/" && strings.HasSuffix(p, "/") {
		clean += "/"
	}
	return clean
}

// rewritePage has an answer's links rewritten as it is read, if it is a whole page of HTML.
func (l links) rewritePage(resp *http.Response) {
	media, _, _ := mime.ParseMediaType(resp.Header.Get("Content-Type"))
	if media != "text/html" || resp.StatusCode == http.StatusPartialContent {
		return
	}
	var plain io.Reader
	switch resp.Header.Get("Content-Encoding") {
	case "":
		plain = resp.Body
	case "gzip":
		plain = &gunzipper{compressed: resp.Body}
	case "deflate":
		plain = flate.NewReader(resp.Body)
	default:
		return
	}
	resp.Header.Del("Content-Encoding")
	resp.Header.Del("Content-Length")
	if resp.Body != http.NoBody {
		release := conns.From(resp.Request.Context()).Hold(2 * maxTokenBytes) // a token as it came, and as it goes
		resp.ContentLength, resp.Body = -1, pageBody{l.newPage(plain), resp.Body, release}
	}
}

// gunzipper waits for the stream's header only when it is read.
type gunzipper struct {
	compressed io.Reader
	plain      *gzip.Reader
}

func (g *gunzipper) Read(p []byte) (n int, err error) {
	if g.plain == nil {
		if g.plain, err = gzip.NewReader(g.compressed); err != nil {
			return 0, err
		}
	}
	return g.plain.Read(p)
}

type pageBody struct {
	*page
	body    io.Closer
	release func()
}

func (b pageBody) Close() error {
	b.release()
	return b.body.Close()
}

// A page reads HTML with its links rewritten.
type page struct {
	links
	source io.Reader
	tokens *html.Tokenizer
	ready  bytes.Buffer
	// ended is why there are no more tokens.
	ended error
}

func (l links) newPage(source io.Reader) *page {
	p := &page{links: l, source: source, tokens: html.NewTokenizer(source)}
	p.tokens.SetMaxBuf(maxTokenBytes)
	return p
}

func (p *page) Read(out []byte) (int, error) {
	// It goes on through what has already arrived, since each read becomes a write to the client.
	for p.ended == nil && (p.ready.Len() == 0 || p.ready.Len() < len(out) && bytes.Contains(p.tokens.Buffered(), []byte(">"))) {
		p.next()
	}
	switch {
	case p.ready.Len() > 0:
		return p.ready.Read(out)
	case errors.Is(p.ended, html.ErrBufferExceeded):
		return p.source.Read(out)
	}
	return 0, p.ended
}

// next makes one more token ready.
func (p *page) next() {
	kind, start := p.tokens.Next(), p.ready.Len()
	p.ready.Write(p.tokens.Raw())
	switch kind {
	case html.ErrorToken:
		p.ended = p.tokens.Err()
		p.ready.Write(p.tokens.Buffered())
	case html.StartTagToken, html.SelfClosingTagToken:
		if tag := p.tokens.Token(); p.rewriteTag(tag) {
			p.ready.Truncate(start)
			p.ready.WriteString(tag.String())
		}
	}
}

func (l links) rewriteTag(tag html.Token) (changed bool) {
	for i, attribute := range tag.Attr {
		if slices.Contains(tagsWithLinkIn(attribute.Key), tag.Data) {
			tag.Attr[i].Val = l.rewrite(attribute.Val)
			changed = changed || tag.Attr[i].Val != attribute.Val
		}
	}
	return changed
}

// tagsWithLinkIn returns the tags in which an attribute holds one URL.
func tagsWithLinkIn(attribute string) []string {
	switch attribute {
	case "href":
		return []string{"a", "area", "base", "link"}
	case "src":
		return []string{"audio", "embed", "frame", "iframe", "img", "input", "script", "source", "video"}
	case "action":
		return []string{"form"}
	case "formaction":
		return []string{"button", "input"}
	case "cite":
		return []string{"blockquote", "del", "ins", "q"}
	case "longdesc":
		return []string{"frame", "iframe", "img"}
	case "usemap":
		return []string{"img", "input", "object"}
	case "codebase":
		return []string{"applet", "object"}
	case "classid", "data":
		return []string{"object"}
	case "poster":
		return []string{"video"}
	case "background":
		return []string{"body"}
	case "icon":
		return []string{"command"}
	case "manifest":
		return []string{"html"}
	case "profile":
		return []string{"head"}
	}
	return nil
}
