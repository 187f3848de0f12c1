//go:build linux

package oci

import (
	"bufio"
	"context"
	"errors"
	"io"
	"io/fs"
	"os"
	"slices"
	"sync"

	"golang.org/x/sys/unix"
	"k8s.io/apimachinery/pkg/types"

	"github.com/wherry-k8s/wherry/internal/node/filesystem"
	"github.com/wherry-k8s/wherry/internal/node/oci/supervisor"
	"github.com/wherry-k8s/wherry/internal/node/runtime"
)

// logBuffer holds any record of a log.
const logBuffer = 64 << 10

// Logs implements runtime.Runtime.
func (r *Runtime) Logs(ctx context.Context, uid types.UID, q runtime.LogQuery, out runtime.LogSink) error {
	opened, _ := r.openLog(uid, q.Container, q.Attempt)
	if opened == nil {
		return errors.New("the node no longer has them")
	}
	defer opened.Close()
	r.mu.Lock()
	c := r.running[opened.Name()]
	r.mu.Unlock()
	dir := filesystem.PathOf(opened.Fd()) // which stays true if the log is moved among the kept ones
	if !q.Follow || c == nil {
		return copyLog(ctx, dir, q.Tail, nil, out)
	}

	live, stop := context.WithCancel(ctx)
	var waiting sync.WaitGroup
	defer waiting.Wait()
	defer stop()
	waiting.Go(func() {
		select {
		case <-c.ended:
			stop()
		case <-live.Done():
		}
	})
	watch, err := watchDir(live, dir, unix.IN_MODIFY|unix.IN_CREATE)
	if err != nil {
		return err
	}
	defer watch.close()
	return copyLog(ctx, dir, q.Tail, watch, out)
}

// copyLog passes on the last tail lines of the log in dir, or all if tail is
// negative, and then whatever is added for as long as watch lasts.
func copyLog(ctx context.Context, dir string, tail int64, watch *dirWatch, out runtime.LogSink) error {
	log := &logReader{dir: dir, in: bufio.NewReaderSize(nil, logBuffer)}
	defer log.close()
	log.segment, log.offset = findTail(dir, tail)
	for {
		// A file is complete once it has a successor, so look for that first.
		later := slices.DeleteFunc(supervisor.Segments(dir), func(n int) bool { return n <= log.segment })
		if err := log.drain(ctx, out); err != nil {
			return err
		}
		switch {
		case len(later) > 0:
			log.close()
			log.segment, log.offset = later[0], 0
		case watch == nil:
			return nil
		default:
			out.Flush()
			if !watch.next() {
				watch = nil // one more pass, for the last lines
			}
		}
	}
}

// logReader is a place in a log.
type logReader struct {
	dir     string
	segment int
	offset  int64
	file    *os.File // of the segment, once it exists
	in      *bufio.Reader
}

func (l *logReader) close() {
	_ = l.file.Close()
	l.file = nil
}

// drain passes on the whole records that are left in the segment.
func (l *logReader) drain(ctx context.Context, out runtime.LogSink) (err error) {
	if l.file == nil {
		if l.file, err = os.Open(supervisor.SegmentPath(l.dir, l.segment)); errors.Is(err, fs.ErrNotExist) {
			return ctx.Err()
		} else if err != nil {
			return err
		}
	}
	l.in.Reset(io.NewSectionReader(l.file, l.offset, 1<<62))
	for ctx.Err() == nil {
		line, err := l.in.ReadSlice('\n')
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil && !errors.Is(err, bufio.ErrBufferFull) {
			return err
		}
		l.offset += int64(len(line))
		if record, ok := supervisor.ParseRecord(line); ok {
			if err := out.Line(record.Time, record.Text, record.Partial); err != nil {
				return err
			}
		}
	}
	return ctx.Err()
}

// findTail returns where the last records of a log begin.
func findTail(dir string, records int64) (segment int, offset int64) {
	segments := supervisor.Segments(dir)
	if len(segments) == 0 {
		return 0, 0
	}
	if records < 0 {
		return segments[0], 0
	}
	for _, n := range slices.Backward(segments) {
		if offset, found := skipBack(supervisor.SegmentPath(dir, n), &records); found {
			return n, offset
		}
	}
	return segments[0], 0
}

// skipBack passes newlines from the end of a file, counting them down, and
// returns the offset after the first one that it has no count left for.
func skipBack(path string, newlines *int64) (offset int64, found bool) {
	f, err := os.Open(path)
	if err != nil {
		return 0, false
	}
	defer func() { _ = f.Close() }()
	buf := make([]byte, logBuffer)
	for end, _ := f.Seek(0, io.SeekEnd); end > 0; end -= logBuffer {
		start := max(end-logBuffer, 0)
		n, _ := f.ReadAt(buf[:end-start], start)
		for i := n - 1; i >= 0; i-- {
			if buf[i] != '\n' {
				continue
			}
			if *newlines == 0 {
				return start + int64(i) + 1, true
			}
			*newlines--
		}
	}
	return 0, false
}
