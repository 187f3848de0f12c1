package api

import (
	"bufio"
	"context"
	"encoding/binary"
	"errors"
	"io"
	"net/http"
	"strconv"
	"strings"
	"time"

	"golang.org/x/net/websocket"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/utils/ptr"

	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/store"
)

const (
	bookmarkInterval = time.Minute
	maxWatchSeconds  = 3600
)

// watchStream sends one client the changes to its selection.
type watchStream struct {
	*Call
	*selection
	out      io.Writer    // takes one whole event per Write
	flush    func() error // ends a batch of events
	framed   bool         // protobuf events carry their length
	buf      []byte
	sent     bool
	revision uint64 // the client has everything up to here
}

func serveWatch(c *Call) error {
	s, err := c.selection()
	if err != nil {
		return err
	}
	if c.output.media == mediaYAML {
		c.output.media = "" // YAML has no stream form
	}
	if err := c.acceptable(); err != nil {
		return err
	}
	state := c.server.store.Durable()
	from, err := revisionIn(state, s.ResourceVersion)
	if err != nil {
		return err
	}
	initial := ptr.Deref(s.SendInitialEvents, from == 0)
	if initial || from == 0 {
		from = state.Revision()
	}
	if !initial {
		state = nil
	}
	changes := c.server.store.Watch(from, c.Kind.Resource)
	defer changes.Close()

	seconds := min(ptr.Deref(s.TimeoutSeconds, 0), maxWatchSeconds)
	if seconds <= 0 {
		seconds = maxWatchSeconds
	}
	ctx, cancel := context.WithTimeout(c.Context(), time.Duration(seconds)*time.Second)
	defer cancel()
	w := &watchStream{Call: c, selection: s, revision: from}
	if strings.EqualFold(c.Request.Header.Get("Upgrade"), "websocket") {
		w.overWebSocket(cancel, func() { w.run(ctx, state, changes) })
		return nil
	}
	w.overHTTP()
	w.run(ctx, state, changes)
	return nil
}

func (w *watchStream) overHTTP() {
	contentType := w.output.media
	w.framed = contentType == mediaProtobuf
	if w.framed {
		contentType += ";stream=watch"
	}
	w.begin(http.StatusOK, contentType)
	control := http.NewResponseController(w.Writer)
	buffered := bufio.NewWriterSize(&timeoutWriter{w.Writer, control}, 16<<10)
	w.out = buffered
	w.flush = func() error {
		return errors.Join(buffered.Flush(), control.Flush(), control.SetWriteDeadline(time.Time{}))
	}
}

// timeoutWriter gives up on a client that takes nothing for a whole request timeout.
type timeoutWriter struct {
	w       io.Writer
	control interface{ SetWriteDeadline(time.Time) error }
}

func (p *timeoutWriter) Write(data []byte) (int, error) {
	if err := p.control.SetWriteDeadline(time.Now().Add(requestTimeout)); err != nil {
		return 0, err
	}
	return p.w.Write(data)
}

func (w *watchStream) overWebSocket(cancel, run func()) {
	w.code = http.StatusSwitchingProtocols
	websocket.Server{Handler: func(conn *websocket.Conn) {
		if w.output.media == mediaProtobuf {
			conn.PayloadType = websocket.BinaryFrame
		}
		w.out, w.flush = &timeoutWriter{conn, conn}, func() error { return nil }
		closed := make(chan struct{})
		go func() {
			defer close(closed)
			_, _ = io.Copy(io.Discard, conn) // returns when either side closes
			cancel()
		}()
		run()
		_ = conn.Close()
		<-closed
	}}.ServeHTTP(w.Writer, w.Request)
}

// run sends the objects in initial, if it is not nil, and then each change.
func (w *watchStream) run(ctx context.Context, initial *store.Snapshot, changes *store.Watcher) {
	err := w.sendInitial(initial)
	if err == nil {
		err = w.follow(ctx, changes)
	}
	if errors.Is(err, store.ErrExpired) {
		err = errExpired(w.revision)
	}
	if err != nil && !errors.Is(err, store.ErrClosed) {
		status := w.statusOf(err)
		status.APIVersion, status.Kind = "v1", "Status"
		if data, err := marshal(w.output.media, &status); err == nil {
			_ = w.write(watch.Error, data) // the failure may be that the client is gone
		}
	}
	_ = w.flush()
}

func (w *watchStream) sendInitial(state *store.Snapshot) error {
	if state == nil {
		return nil
	}
	for _, stored := range w.candidates(state) {
		if err := w.sendChange(&store.Change{New: stored}); err != nil {
			return err
		}
	}
	if w.SendInitialEvents == nil {
		return nil
	}
	return w.bookmark(map[string]string{metav1.InitialEventsAnnotationKey: "true"})
}

func (w *watchStream) follow(ctx context.Context, watcher *store.Watcher) error {
	tick := time.NewTicker(bookmarkInterval)
	defer tick.Stop()
	for last := false; !last; {
		mark := false
		select {
		case <-watcher.Ready():
		case <-tick.C:
			mark = true
		case <-ctx.Done():
			if cause := context.Cause(ctx); errors.Is(cause, store.ErrExpired) { // An Interceptor may say so.
				return cause
			}
			mark, last = true, true
		case <-w.Kind.Retired:
			last = true
			_ = w.server.store.Pending().Wait(ctx) // so that the last deletions are sent
		}
		state, changes, err := watcher.Poll()
		if err != nil {
			return err
		}
		for _, change := range changes {
			if err := w.sendChange(change); err != nil {
				return err
			}
		}
		w.revision = state.Revision()
		if mark {
			if err := w.bookmark(nil); err != nil {
				return err
			}
		}
		if err := w.flush(); err != nil {
			return err
		}
	}
	return nil
}

// sendChange tells a change as the selection sees it: an object that stops matching is deleted.
func (w *watchStream) sendChange(change *store.Change) error {
	before, err := w.pick(change.Old)
	if err != nil {
		return err
	}
	after, err := w.pick(change.New)
	switch {
	case err != nil, before == nil && after == nil:
		return err
	case before == nil:
		return w.sendObject(watch.Added, after)
	case after != nil:
		return w.sendObject(watch.Modified, after)
	case change.New == nil:
		if before, err = w.Kind.Served(change.Last); err != nil {
			return err
		}
	default:
		before = kinds.Shallow(before)
		before.SetResourceVersion(change.New.GetResourceVersion())
	}
	return w.sendObject(watch.Deleted, before)
}

func (w *watchStream) bookmark(annotations map[string]string) error {
	if !w.AllowWatchBookmarks {
		return nil
	}
	obj := w.Kind.New()
	obj.SetResourceVersion(strconv.FormatUint(w.revision, 10))
	obj.SetAnnotations(annotations)
	return w.sendObject(watch.Bookmark, obj)
}

func (w *watchStream) sendObject(event watch.EventType, obj kinds.Object) error {
	data, err := w.marshalObject(obj, !w.sent)
	if err != nil {
		return err
	}
	defer w.hold(2 * len(data))() // the event is a copy
	w.sent = true
	return w.write(event, data)
}

func (w *watchStream) write(event watch.EventType, object []byte) (err error) {
	buf := w.buf[:0]
	if w.output.media == mediaProtobuf {
		m := &metav1.WatchEvent{Type: string(event), Object: runtime.RawExtension{Raw: object}}
		size := m.Size()
		if w.framed {
			buf = binary.BigEndian.AppendUint32(buf, uint32(size))
		}
		if buf, err = appendMessage(buf, m, size); err != nil {
			return err
		}
	} else {
		buf = append(append(append(buf, `{"type":"`...), event...), `","object":`...)
		buf = append(append(buf, object[:len(object)-1]...), "}\n"...) // the object ends in a newline
	}
	if len(buf) <= maxCachedEncoding {
		w.buf = buf
	}
	_, err = w.out.Write(buf)
	return err
}
