package main

import (
	"cmp"
	"compress/gzip"
	"fmt"
	"io"
	"maps"
	"net"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
)

// mirror describes each request in its answer: over HTTP on port 8080, and HTTPS on 8443. At /answer it
// answers as the query says, and at /echo it accepts any upgrade, and then sends back what it is sent.
func mirror() (err error) {
	handler := http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		switch r.URL.Path {
		case "/answer":
			answerAsAsked(w, r)
		case "/echo":
			if conn, in, err := http.NewResponseController(w).Hijack(); err == nil {
				defer conn.Close()
				fmt.Fprintf(conn, "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: %s\r\n\r\n", r.Header.Get("Upgrade"))
				fmt.Fprintln(conn, describe(r))
				_, _ = io.Copy(conn, in)
			}
		default:
			body, _ := io.ReadAll(r.Body)
			fmt.Fprintln(w, describe(r), string(body))
		}
	})
	secure := httptest.NewUnstartedServer(handler)
	if secure.Listener, err = net.Listen("tcp", ":8443"); err != nil {
		return err
	}
	secure.StartTLS()
	return http.ListenAndServe(":8080", handler)
}

func describe(r *http.Request) string {
	parts := []string{fmt.Sprintf("%s %s at %s on %s", r.Method, r.RequestURI, r.Host, r.Context().Value(http.LocalAddrContextKey))}
	for _, name := range slices.Sorted(maps.Keys(r.Header)) {
		parts = append(parts, name+": "+strings.Join(r.Header[name], ", "))
	}
	return strings.Join(parts, "; ") + ";"
}

// answerAsAsked takes the status and the body from the parameters of those names, and the rest as headers.
func answerAsAsked(w http.ResponseWriter, r *http.Request) {
	_, _ = io.Copy(io.Discard, r.Body)
	query := r.URL.Query()
	status, body := cmp.Or(number(query.Get("status")), http.StatusOK), query.Get("body")
	query.Del("status")
	query.Del("body")
	maps.Copy(w.Header(), query)
	w.WriteHeader(status)
	var out io.Writer = w
	if query.Get("Content-Encoding") == "gzip" {
		compressed := gzip.NewWriter(w)
		defer compressed.Close()
		out = compressed
	}
	_, _ = io.WriteString(out, body)
}
