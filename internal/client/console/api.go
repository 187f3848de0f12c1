package console

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"regexp"
	"strings"
	"sync"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/wherry-k8s/wherry/internal/base/history"
	"github.com/wherry-k8s/wherry/internal/client/logs"
	"github.com/wherry-k8s/wherry/internal/client/ops"
	"github.com/wherry-k8s/wherry/internal/client/terminal"
)

const (
	readTimeout = 30 * time.Second
	// firstLines is how many lines a log begins with.
	firstLines = 300
)

// statusOf keeps 401 for the console's own token, so that a page can tell it from the cluster's refusal.
func statusOf(err error) int {
	switch {
	case apierrors.IsNotFound(err):
		return http.StatusNotFound
	case apierrors.IsForbidden(err):
		return http.StatusForbidden
	case apierrors.IsBadRequest(err):
		return http.StatusBadRequest
	}
	return http.StatusBadGateway
}

// answer sends what read finds in the span that a request asks for.
func (c *console) answer(w http.ResponseWriter, r *http.Request, read func(context.Context, time.Duration) (any, error)) error {
	span, err := time.ParseDuration(r.FormValue("span"))
	if err != nil || span <= 0 || span > history.MaxSpan {
		return apierrors.NewBadRequest(fmt.Sprintf("the span %q is not a time of up to a week", r.FormValue("span")))
	}
	ctx, cancel := context.WithTimeout(r.Context(), readTimeout)
	defer cancel()
	found, err := read(ctx, span)
	if err != nil {
		return err
	}
	w.Header().Set("Content-Type", "application/json")
	return json.NewEncoder(w).Encode(map[string]any{"server": c.Server, "flags": c.flags(), "found": found})
}

// flags returns what a command needs to reach the same cluster.
func (c *console) flags() (flags string) {
	for _, flag := range [][2]string{{"--kubeconfig", c.Kubeconfig}, {"--context", c.Context}} {
		if name, value := flag[0], flag[1]; value != "" {
			flags += fmt.Sprintf(" %s='%s'", name, strings.ReplaceAll(value, "'", `'\''`))
		}
	}
	return flags
}

func (c *console) serveStatus(w http.ResponseWriter, r *http.Request) error {
	return c.answer(w, r, func(ctx context.Context, span time.Duration) (any, error) {
		return c.Client.Status(ctx, ops.StatusOptions{AllNamespaces: c.Options.AllNamespaces, Span: span})
	})
}

func subjectOf(r *http.Request) (history.Subject, error) {
	s := history.Subject{Kind: r.FormValue("kind"), Namespace: r.FormValue("namespace"), Name: r.FormValue("name")}
	if len(validation.IsDNS1123Label(s.Namespace))+len(validation.IsDNS1123Subdomain(s.Name)) > 0 {
		return s, apierrors.NewBadRequest(fmt.Sprintf("no application can be named %q in the namespace %q", s.Name, s.Namespace))
	}
	return s, nil
}

func (c *console) serveApplication(w http.ResponseWriter, r *http.Request) error {
	subject, err := subjectOf(r)
	if err != nil {
		return err
	}
	return c.answer(w, r, func(ctx context.Context, span time.Duration) (any, error) { return c.Client.Detail(ctx, subject, span) })
}

// logLine is a line of a log, or with Failure a word about one that cannot be read.
type logLine struct {
	Time      time.Time `json:"time,omitzero"`
	Pod       string    `json:"pod,omitempty"`
	Container string    `json:"container,omitempty"`
	Text      string    `json:"text"`
	Failure   bool      `json:"failure,omitempty"`
}

var colourCodes = sync.OnceValue(func() *regexp.Regexp { return regexp.MustCompile("\x1b\\[[0-9;]*m") })

// serveLogs sends lines of JSON, for as long as the browser takes them.
func (c *console) serveLogs(w http.ResponseWriter, r *http.Request) error {
	subject, err := subjectOf(r)
	if err != nil {
		return err
	}
	w.Header().Set("Content-Type", "application/x-ndjson")
	var sending sync.Mutex
	lines, control := json.NewEncoder(w), http.NewResponseController(w)
	send := func(line logLine) error {
		sending.Lock()
		defer sending.Unlock()
		line.Text = terminal.Plain(colourCodes().ReplaceAllString(line.Text, ""))
		if err := lines.Encode(line); err != nil {
			return err
		}
		return control.Flush()
	}
	report := func(err error) { _ = send(logLine{Text: err.Error(), Failure: true}) } // A browser that has gone cannot be told.
	if err := control.Flush(); err != nil {
		return err
	}
	query := logs.Query{
		Namespace: subject.Namespace, Kind: subject.Kind, Name: subject.Name, Tail: firstLines, Follow: true, Missed: report,
	}
	err = logs.Read(r.Context(), c.Client.Core(), query, func(line logs.Line) error {
		return send(logLine{Time: line.Time, Pod: line.Pod, Container: line.Container, Text: line.Text})
	})
	if err != nil {
		report(err)
	}
	return nil
}
