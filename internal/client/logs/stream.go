package logs

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"iter"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/wherry-k8s/wherry/internal/base/logapi"
)

// maxLine is the length at which a line is broken into several.
const maxLine = 1 << 20

// A cursor is a place in a log: after so many of the lines that bear one time.
type cursor struct {
	time  time.Time
	lines int
}

func (c *cursor) advance(at time.Time) {
	if !at.Equal(c.time) {
		*c = cursor{time: at}
	}
	c.lines++
}

// covers reports whether c is at or past another cursor.
func (c cursor) covers(other cursor) bool {
	return other.time.Before(c.time) || other.time.Equal(c.time) && other.lines <= c.lines
}

// lines yields the lines of a run that come after its cursor, and moves that. An error is the last thing yielded.
func (r *reader) lines(ctx context.Context, run *run, options corev1.PodLogOptions) iter.Seq2[Line, error] {
	return func(yield func(Line, error) bool) {
		if run.ended() && run.End.Before(r.since) {
			return
		}
		if run.read.time.Before(r.since) {
			run.read = cursor{time: r.since}
		}
		options.Container, options.Previous, options.Timestamps = run.Container, run.previous, true
		if !run.read.time.IsZero() {
			options.SinceTime = &metav1.Time{Time: run.read.time}
		}
		body, err := r.client.Pods(r.Namespace).GetLogs(run.Pod.Name, &options).
			Param(logapi.NodeParam, run.Node).Param(logapi.UIDParam, string(run.Pod.UID)).
			Param(logapi.AttemptParam, fmt.Sprint(run.Attempt)).Stream(ctx)
		if err != nil {
			if !apierrors.IsNotFound(err) && !apierrors.IsBadRequest(err) { // which mean that the log has gone
				yield(Line{}, err)
			}
			return
		}
		defer body.Close()
		var here cursor
		caughtUp := false // From then on nothing is skipped, even if the node's clock is set back.
		for line, err := range parse(body) {
			if err == nil {
				here.advance(line.Time)
				caughtUp = caughtUp || !run.read.covers(here)
				if !caughtUp {
					continue
				}
				run.read = here
			}
			line.Pod, line.Container = run.Pod.Name, run.Container
			if !yield(line, err) {
				return
			}
		}
	}
}

// parse yields the times and texts of a log with timestamps. A line that has none is
// no output, but a node's remark that the log has gone.
func parse(log io.Reader) iter.Seq2[Line, error] {
	return func(yield func(Line, error) bool) {
		in := bufio.NewReader(log)
		var at time.Time
		for continued := false; ; {
			piece, whole, err := readPiece(in)
			if err != nil && !errors.Is(err, io.EOF) {
				yield(Line{}, err) // and not half a line, which the next attempt will have whole
				return
			}
			text := string(piece)
			if !continued {
				var stamp string
				stamp, text, _ = strings.Cut(text, " ")
				at, _ = time.Parse(time.RFC3339Nano, stamp)
			}
			isOutput := !at.IsZero() && (text != "" || !continued)
			if isOutput && !yield(Line{Time: at, Text: text}, nil) {
				return
			}
			if err != nil {
				return
			}
			continued = !whole
		}
	}
}

// readPiece returns the rest of a line without its end, or about maxLine bytes of it.
func readPiece(in *bufio.Reader) (piece []byte, whole bool, err error) {
	for len(piece) < maxLine {
		more, err := in.ReadSlice('\n')
		piece = append(piece, more...)
		if !errors.Is(err, bufio.ErrBufferFull) {
			return bytes.TrimSuffix(bytes.TrimSuffix(piece, []byte("\n")), []byte("\r")), true, err
		}
	}
	return piece, false, nil
}
