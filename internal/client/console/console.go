// Package console shows a cluster in a browser. It runs on the user's machine with the user's
// rights, and only reads.
//
// The pages are static, and fetch JSON that they put into the document as text. The token goes from the
// URL's fragment to the origin's storage, and then in a header: a cookie would reach every port of this machine.
package console

import (
	"context"
	"crypto/rand"
	"crypto/subtle"
	"embed"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"net/http"
	"net/url"
	"slices"
	"time"

	"github.com/wherry-k8s/wherry/internal/client/ops"
)

//go:embed web
var web embed.FS

// policy lets the pages load nothing from elsewhere, and make no markup of a string.
const policy = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; " +
	"base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"

// Config configures a console.
type Config struct {
	Client  *ops.Client
	Options ops.StatusOptions
	// Port is on 127.0.0.1. Zero means any.
	Port uint16
	// Server is the cluster's address. Kubeconfig and Context are the flags that chose it, if any did.
	Server, Kubeconfig, Context string
	// Ready is given the URL to open.
	Ready func(url string)
}

type console struct {
	Config
	token string
}

// Serve returns nil when ctx ends. It fails at once if the cluster cannot be read.
func Serve(ctx context.Context, cfg Config) error {
	first, cancel := context.WithTimeout(ctx, readTimeout)
	defer cancel()
	if _, err := cfg.Client.Status(first, cfg.Options); err != nil {
		return err
	}
	l, err := net.Listen("tcp", fmt.Sprint("127.0.0.1:", cfg.Port))
	if err != nil {
		return fmt.Errorf("%w: give --port another, or leave it out", err)
	}
	c := &console{cfg, rand.Text()}
	server := &http.Server{
		Handler:           c.handler(),
		BaseContext:       func(net.Listener) context.Context { return ctx },
		ReadHeaderTimeout: 10 * time.Second, IdleTimeout: time.Minute, MaxHeaderBytes: 64 << 10,
	}
	defer context.AfterFunc(ctx, func() { _ = server.Close() })()
	cfg.Ready(fmt.Sprintf("http://%s/#token=%s", l.Addr(), c.token))
	if err := server.Serve(l); !errors.Is(err, http.ErrServerClosed) {
		return err
	}
	return nil
}

func (c *console) handler() http.Handler {
	files, _ := fs.Sub(web, "web") // It is embedded.
	mux := http.NewServeMux()
	mux.Handle("GET /", http.FileServerFS(files))
	mux.Handle("GET /api/status", c.withToken(c.serveStatus))
	mux.Handle("GET /api/application", c.withToken(c.serveApplication))
	mux.Handle("GET /api/logs", c.withToken(c.serveLogs))
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Security-Policy", policy)
		w.Header().Set("X-Content-Type-Options", "nosniff")
		w.Header().Set("Referrer-Policy", "no-referrer")
		w.Header().Set("Cache-Control", "no-store")
		// A site can point a name of its own at loopback. The port may differ, through an SSH tunnel.
		if host := (&url.URL{Host: r.Host}).Hostname(); !slices.Contains([]string{"127.0.0.1", "::1", "localhost"}, host) {
			http.Error(w, "The console answers only at localhost and 127.0.0.1.", http.StatusMisdirectedRequest)
			return
		}
		mux.ServeHTTP(w, r)
	})
}

func (c *console) withToken(serve func(http.ResponseWriter, *http.Request) error) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if subtle.ConstantTimeCompare([]byte(r.Header.Get("Authorization")), []byte("Bearer "+c.token)) != 1 {
			http.Error(w, "Open the address that wherry console printed, with its token.", http.StatusUnauthorized)
		} else if err := serve(w, r); err != nil {
			http.Error(w, err.Error(), statusOf(err))
		}
	})
}
