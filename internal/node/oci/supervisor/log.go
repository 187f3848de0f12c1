//go:build linux

package supervisor

import (
	"bytes"
	"os"
	"path"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"
)

// The names of a container's output streams.
const (
	Stdout = "stdout"
	Stderr = "stderr"
)

// A container's log is a series of numbered files in its directory, in the
// format of the Container Runtime Interface, which log shippers know. Files are
// never renamed, so a reader can follow the log across a rotation.
const (
	maxRecord   = 16 << 10
	segmentSize = 10 << 20
	maxSegments = 5
)

// Record is a line of output, or a part of one.
type Record struct {
	Time   time.Time
	Stream string
	// Partial means that the next record of the stream continues the line.
	Partial bool
	Text    []byte
}

func (r Record) appendTo(b []byte) []byte {
	b = append(r.Time.UTC().AppendFormat(b, time.RFC3339Nano), ' ')
	b = append(b, r.Stream...)
	if r.Partial {
		b = append(b, " P "...)
	} else {
		b = append(b, " F "...)
	}
	return append(append(b, r.Text...), '\n')
}

// ParseRecord decodes one line of a log file. The record's text aliases line.
func ParseRecord(line []byte) (r Record, ok bool) {
	fields := bytes.SplitN(bytes.TrimSuffix(line, []byte("\n")), []byte(" "), 4)
	if len(fields) < 4 {
		return r, false
	}
	at, err := time.Parse(time.RFC3339Nano, string(fields[0]))
	return Record{Time: at, Stream: string(fields[1]), Partial: string(fields[2]) == "P", Text: fields[3]}, err == nil
}

// Segments returns the numbers of the log files in dir, oldest first.
func Segments(dir string) []int {
	entries, _ := os.ReadDir(dir)
	var numbers []int
	for _, e := range entries {
		if stem, ok := strings.CutSuffix(e.Name(), ".log"); ok {
			if n, err := strconv.Atoi(stem); err == nil {
				numbers = append(numbers, n)
			}
		}
	}
	slices.Sort(numbers)
	return numbers
}

// SegmentPath returns the path of a log file.
func SegmentPath(dir string, n int) string { return path.Join(dir, strconv.Itoa(n)+".log") }

// LogSize returns the bytes in the log files in dir.
func LogSize(dir string) (size int64) {
	for _, n := range Segments(dir) {
		if info, err := os.Stat(SegmentPath(dir, n)); err == nil {
			size += info.Size()
		}
	}
	return size
}

// logWriter appends to a container's log. When the disk is full it drops
// output rather than stall the container.
type logWriter struct {
	dir string

	mu      sync.Mutex
	file    *os.File // nil until there is something to write
	segment int
	size    int64
}

func newLogWriter(dir string) *logWriter {
	w := &logWriter{dir: dir}
	if old := Segments(dir); len(old) > 0 {
		w.segment = old[len(old)-1]
	}
	return w
}

// write logs the whole lines in unfinished+data, and returns the rest.
func (w *logWriter) write(stream string, unfinished, data []byte) (rest []byte) {
	if len(unfinished) > 0 {
		data = append(unfinished, data...)
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	r := Record{Time: time.Now(), Stream: stream}
	var out []byte
	for {
		line, after, whole := bytes.Cut(data, []byte("\n"))
		r.Partial = len(line) > maxRecord
		if r.Partial {
			line, after = data[:maxRecord], data[maxRecord:]
		} else if !whole {
			break
		}
		r.Text, data = line, after
		out = r.appendTo(out)
	}
	w.appendLocked(out)
	return bytes.Clone(data)
}

// flush logs a last line that has no newline.
func (w *logWriter) flush(stream string, unfinished []byte) {
	if len(unfinished) > 0 {
		w.mu.Lock()
		defer w.mu.Unlock()
		w.appendLocked(Record{Time: time.Now(), Stream: stream, Partial: true, Text: unfinished}.appendTo(nil))
	}
}

func (w *logWriter) appendLocked(records []byte) {
	if len(records) == 0 {
		return
	}
	if w.size >= segmentSize {
		_ = w.file.Close()
		w.file, w.size = nil, 0
		w.segment++
		_ = os.Remove(SegmentPath(w.dir, w.segment-maxSegments))
	}
	if w.file == nil {
		f, err := os.OpenFile(SegmentPath(w.dir, w.segment), os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
		if err != nil {
			return
		}
		w.file = f
		if info, err := f.Stat(); err == nil {
			w.size = info.Size()
		}
	}
	if _, err := w.file.Write(records); err != nil {
		_ = w.file.Truncate(w.size) // leave no half record
		return
	}
	w.size += int64(len(records))
}

func (w *logWriter) close() { _ = w.file.Close() }
