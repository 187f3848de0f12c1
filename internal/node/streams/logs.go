package streams

import (
	"bufio"
	"errors"
	"io"
	"math"
	"net/http"
	"strconv"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/validation/field"
	"k8s.io/streaming/pkg/httpstream/wsstream"
	"k8s.io/utils/ptr"

	"github.com/wherry-k8s/wherry/internal/base/logapi"
	"github.com/wherry-k8s/wherry/internal/node/runtime"
	"github.com/wherry-k8s/wherry/internal/objects"
)

// logTime is RFC 3339 with all nine decimals, so that lines align and sort.
const logTime = "2006-01-02T15:04:05.000000000Z07:00"

func (n *Node) serveLogs(w http.ResponseWriter, req *http.Request, pod *corev1.Pod) error {
	opts, err := logOptions(req, pod.Name)
	if err != nil {
		return err
	}
	name, err := chooseContainer(pod, opts.Container)
	if err != nil {
		return err
	}
	attempt, err := logAttempt(pod, name, n.Runtime.Inspect(pod.UID).Find(name), opts.Previous)
	if err != nil {
		return err
	}
	n.copyLog(w, req, logapi.Run{Pod: logapi.Pod{UID: pod.UID}, Container: name, Attempt: attempt}, opts)
	return nil
}

func (n *Node) copyLog(w http.ResponseWriter, req *http.Request, run logapi.Run, opts *corev1.PodLogOptions) {
	out := &logFormatter{timestamps: opts.Timestamps, room: ptr.Deref(opts.LimitBytes, math.MaxInt64)}
	if opts.SinceSeconds != nil {
		out.since = n.Clock.Now().Add(-time.Duration(min(*opts.SinceSeconds, math.MaxInt32)) * time.Second)
	} else if opts.SinceTime != nil {
		out.since = opts.SinceTime.Time
	}
	if wsstream.IsWebSocketRequest(req) {
		socket, wait := logSocket(w, req)
		defer wait()
		out.w, out.flush = bufio.NewWriter(socket), func() error { return nil }
	} else {
		w.Header().Set("Content-Type", "text/plain")
		w.Header().Set("X-Content-Type-Options", "nosniff")
		out.w, out.flush = bufio.NewWriter(w), http.NewResponseController(w).Flush
	}
	defer out.Flush()
	query := runtime.LogQuery{Container: run.Container, Attempt: run.Attempt, Tail: ptr.Deref(opts.TailLines, -1), Follow: opts.Follow}
	err := n.Runtime.Logs(req.Context(), run.Pod.UID, query, out)
	if err != nil && !errors.Is(err, errLogLimit) && req.Context().Err() == nil {
		_, _ = out.w.WriteString("unable to retrieve container logs: " + err.Error() + "\n")
	}
}

// logSocket returns a writer to the WebSocket that req asks for, and a function that closes it.
func logSocket(w http.ResponseWriter, req *http.Request) (socket io.Writer, done func()) {
	from, to := io.Pipe()
	var copying sync.WaitGroup
	copying.Go(func() {
		_ = from.CloseWithError(wsstream.NewReader(from, true, wsstream.NewDefaultReaderProtocols()).Copy(w, req))
	})
	return to, func() {
		_ = to.Close()
		copying.Wait()
	}
}

func logOptions(req *http.Request, pod string) (*corev1.PodLogOptions, error) {
	query := req.URL.Query()
	o := &corev1.PodLogOptions{
		Container: query.Get("container"),
		Follow:    Flag(query, "follow"), Previous: Flag(query, "previous"), Timestamps: Flag(query, "timestamps"),
	}
	var invalid field.ErrorList
	var malformed error
	number := func(name string, least int64, rule string) *int64 {
		if !query.Has(name) {
			return nil
		}
		n, err := strconv.ParseInt(query.Get(name), 10, 64)
		if err != nil {
			malformed = badRequest("%s must be a whole number, not %q", name, query.Get(name))
		} else if n < least {
			invalid = append(invalid, field.Invalid(field.NewPath(name), n, rule))
		}
		return &n
	}
	o.TailLines = number("tailLines", 0, "must be greater than or equal to 0")
	o.LimitBytes = number("limitBytes", 1, "must be greater than 0")
	o.SinceSeconds = number("sinceSeconds", 1, "must be greater than 0")
	if text := query.Get("sinceTime"); text != "" {
		o.SinceTime = &metav1.Time{}
		if o.SinceTime.UnmarshalQueryParameter(text) != nil {
			malformed = badRequest("sinceTime must be in the format of RFC 3339, not %q", text)
		}
		if o.SinceSeconds != nil {
			invalid = append(invalid, field.Forbidden(field.NewPath(""), "at most one of `sinceTime` or `sinceSeconds` may be specified"))
		}
	}
	if malformed == nil && invalid != nil {
		return nil, apierrors.NewInvalid(schema.GroupKind{Kind: "PodLogOptions"}, pod, invalid)
	}
	return o, malformed
}

// logAttempt chooses the run whose log a client means. The previous run of a
// container that waits to restart is the one that has just ended.
func logAttempt(pod *corev1.Pod, name string, run *runtime.Run, previous bool) (int32, error) {
	status := objects.ContainerStatus(pod, name)
	waiting := status != nil && status.State.Waiting != nil
	switch {
	case run != nil && (!previous || waiting && !run.Running()):
		return run.Attempt, nil
	case run != nil && run.Attempt > 0:
		return run.Attempt - 1, nil
	case previous:
		return 0, badRequest("previous terminated container %q in pod %q not found", name, pod.Name)
	case status == nil:
		return 0, badRequest("container %q in pod %q is waiting to start: ContainerCreating", name, pod.Name)
	case !waiting:
		return 0, badRequest("container %q in pod %q is terminated", name, pod.Name)
	}
	reason := status.State.Waiting.Reason
	switch reason {
	case "ErrImagePull":
		reason = "image can't be pulled"
	case "ImagePullBackOff":
		reason = "trying and failing to pull image"
	}
	return 0, badRequest("container %q in pod %q is waiting to start: %s", name, pod.Name, reason)
}

var errLogLimit = errors.New("the limit on bytes is reached")

// logFormatter is a LogSink that writes what a client asked for.
type logFormatter struct {
	w     *bufio.Writer
	flush func() error

	since      time.Time
	timestamps bool
	room       int64
	midLine    bool
	scratch    []byte
}

func (f *logFormatter) Line(at time.Time, text []byte, partial bool) error {
	if at.Before(f.since) {
		return nil
	}
	line := f.scratch[:0]
	if f.timestamps && !f.midLine {
		line = append(at.UTC().AppendFormat(line, logTime), ' ')
	}
	line = append(line, text...)
	if !partial {
		line = append(line, '\n')
	}
	f.scratch, f.midLine = line, partial
	n, err := f.w.Write(line[:min(int64(len(line)), f.room)])
	f.room -= int64(n)
	if f.room == 0 {
		return errLogLimit
	}
	return err
}

func (f *logFormatter) Flush() {
	if f.w.Flush() == nil {
		_ = f.flush()
	}
}
