package api

import (
	"context"
	"errors"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"
	"unicode"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	utilnet "k8s.io/apimachinery/pkg/util/net"
	"k8s.io/apiserver/pkg/authentication/user"
	"k8s.io/apiserver/pkg/authorization/authorizer"
	"k8s.io/apiserver/pkg/endpoints/request"

	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/kinds/check"
	"github.com/wherry-k8s/wherry/internal/registry"
)

// Call is one request, from a known user who is allowed to make it.
type Call struct {
	Writer  http.ResponseWriter
	Request *http.Request
	Info    *request.RequestInfo
	User    user.Info
	// Kind is the kind that the path names, if it names one.
	Kind *kinds.Kind
	// Namespace is empty for a cluster-scoped resource, or for all namespaces.
	Namespace string
	// OnAuthorize, which an Interceptor may set, is told of each right that the call turns out to need.
	OnAuthorize func(asked authorizer.AttributesRecord, allowed bool)

	server *Server
	query  url.Values
	output output
	code   int   // zero until the answer has begun
	room   int64 // what it holds of the workspace

	warnMu   sync.Mutex // webhooks warn concurrently
	warnings []string
}

// Context returns the request's context.
func (c *Call) Context() context.Context { return c.Request.Context() }

// Query returns the request's parameters.
func (c *Call) Query() url.Values {
	if c.query == nil {
		c.query = c.Request.URL.Query()
	}
	return c.query
}

func (c *Call) timeout() time.Duration {
	if d, err := time.ParseDuration(c.Query().Get("timeout")); err == nil && d > 0 {
		return min(d, writeTimeout)
	}
	return writeTimeout
}

func (c *Call) liftDeadlines() {
	control := http.NewResponseController(c.Writer)
	_ = control.SetReadDeadline(time.Time{}) // fails only if the client is gone
	_ = control.SetWriteDeadline(time.Time{})
}

// Warn adds a Warning header to the answer.
func (c *Call) Warn(text string) {
	text = strings.Map(func(r rune) rune {
		if unicode.IsControl(r) {
			return ' '
		}
		return r
	}, text[:min(len(text), maxWarningBytes)])
	c.warnMu.Lock()
	defer c.warnMu.Unlock()
	if text == "" || len(c.warnings) >= maxWarnings || slices.Contains(c.warnings, text) {
		return
	}
	if header, err := utilnet.NewWarningHeader(299, "", text); err == nil {
		c.warnings = append(c.warnings, text)
		c.Writer.Header().Add("Warning", header)
	}
}

// WriteRequest returns a registry request for the object that the call addresses.
func (c *Call) WriteRequest(verb registry.Verb, dryRun []string) registry.Request {
	return registry.Request{
		Verb: verb, Kind: c.Kind, Namespace: c.Namespace, Name: c.Info.Name, Subresource: c.Info.Subresource,
		User: c.User, Manager: c.manager(), DryRun: len(dryRun) > 0, Warn: c.Warn, Interruptible: true,
	}
}

// manager names the owner of the fields that the call sets.
func (c *Call) manager() string {
	if manager := c.Query().Get("fieldManager"); manager != "" {
		return manager
	}
	const maxLength = 128
	program, _, _ := strings.Cut(c.Request.UserAgent(), "/")
	program = strings.ToValidUTF8(program[:min(len(program), maxLength)], "")
	return strings.Map(func(r rune) rune {
		if !unicode.IsPrint(r) {
			return -1
		}
		return r
	}, program)
}

func (c *Call) begin(code int, contentType string) {
	c.leaveRoom() // a client that is slow to read must not keep it
	c.code = code
	c.Writer.Header().Set("Content-Type", contentType)
	c.Writer.WriteHeader(code)
}

func (c *Call) send(code int, contentType string, body []byte) error {
	c.begin(code, contentType)
	_, _ = answerWriter{c}.Write(body) // a client that is gone cannot be told
	return nil
}

// fail answers with err as a Status, unless the answer has begun.
func (c *Call) fail(err error) {
	if c.code != 0 {
		return
	}
	status := shortened(c.statusOf(err))
	if d := status.Details; d != nil && d.RetryAfterSeconds > 0 {
		c.Writer.Header().Set("Retry-After", strconv.Itoa(int(d.RetryAfterSeconds)))
	}
	_ = c.ReplyStatus(status) // a Status always encodes
}

// shortened bounds a refusal that check.Refusal did not make, such as an apply's conflicts.
func shortened(status metav1.Status) metav1.Status {
	status.Message = check.Shorten(status.Message, maxMessageBytes)
	if status.Details != nil && len(status.Details.Causes) > check.MaxFaults {
		status.Details = new(*status.Details)
		status.Details.Causes = status.Details.Causes[:check.MaxFaults]
	}
	return status
}

func (c *Call) statusOf(err error) metav1.Status {
	var known apierrors.APIStatus
	if !errors.As(err, &known) {
		return metav1.Status{Status: metav1.StatusFailure, Code: http.StatusInternalServerError, Message: c.describe(err)}
	}
	status := known.Status()
	if status.Code == 0 {
		status.Code = http.StatusInternalServerError
	}
	if status.Status == "" {
		status.Status = metav1.StatusFailure
	}
	return status
}

// ReplyStatus answers with a Status, whose code is that of the response.
func (c *Call) ReplyStatus(status metav1.Status) error {
	code := int(status.Code)
	if code == 0 {
		code = http.StatusOK
	}
	status.APIVersion, status.Kind = "v1", "Status"
	if c.output.media == "" {
		c.output.media = mediaJSON
	}
	return c.Reply(code, &status)
}

func statusError(code int32, reason metav1.StatusReason, message string) *apierrors.StatusError {
	return &apierrors.StatusError{ErrStatus: metav1.Status{
		Status: metav1.StatusFailure, Code: code, Reason: reason, Message: message, Details: &metav1.StatusDetails{},
	}}
}

func errNoRoute() error {
	return statusError(http.StatusNotFound, metav1.StatusReasonNotFound, "the server could not find the requested resource")
}

func errMethodNotAllowed() error {
	return statusError(http.StatusMethodNotAllowed, metav1.StatusReasonMethodNotAllowed,
		"the server does not allow this method on the requested resource")
}
