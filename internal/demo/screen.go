package demo

import (
	"fmt"
	"io"
	"os"
	"slices"
	"strings"

	"golang.org/x/term"

	"github.com/wherry-k8s/wherry/internal/demo/traffic"
)

type state string

const (
	starting state = "starting"
	ready    state = "ready"
	draining state = "draining"
	gone     state = "gone"
)

// A row is a pod.
type row struct {
	name, version string
	state         state
}

func (r row) String() string { return fmt.Sprintf("  %-24s %s  %s", r.name, r.version, r.state) }

// screen shows the pods: on a terminal as a table that changes in place, and
// elsewhere as a line for each change.
type screen struct {
	out      io.Writer
	terminal bool
	rows     []row
	drawn    int // lines of the table above the cursor
}

func newScreen(out io.Writer) *screen {
	f, ok := out.(*os.File)
	return &screen{out: out, terminal: ok && term.IsTerminal(int(f.Fd())) && os.Getenv("TERM") != "dumb"}
}

// say prints a line, and leaves the table above it as it is.
func (s *screen) say(format string, args ...any) {
	s.drawn = 0
	_, _ = fmt.Fprintf(s.out, format+"\n", args...)
}

func (s *screen) update(r row) {
	i := slices.IndexFunc(s.rows, func(have row) bool { return have.name == r.name })
	switch {
	case i < 0:
		s.rows = append(s.rows, r)
	case s.rows[i] == r:
		return
	default:
		s.rows[i] = r
	}
	if !s.terminal {
		s.say("%s", r)
	}
}

// count counts the pods that are not gone. An empty version or state means any.
func (s *screen) count(version string, state state) (n int) {
	for _, r := range s.rows {
		if r.state != gone && (version == "" || r.version == version) && (state == "" || r.state == state) {
			n++
		}
	}
	return n
}

// draw repaints the table, with the count of requests if there is a load.
func (s *screen) draw(load *traffic.Stream) {
	if !s.terminal {
		return
	}
	var b strings.Builder
	if s.drawn > 0 {
		fmt.Fprintf(&b, "\x1b[%dA", s.drawn)
	}
	for _, r := range s.rows {
		fmt.Fprintf(&b, "%s\x1b[K\n", r.state.paint(r.String()))
	}
	if load != nil {
		tally := load.Tally()
		fmt.Fprintf(&b, "\x1b[K\n  %d requests sent, %d lost\x1b[K\n", tally.Sent, tally.Lost)
	}
	s.drawn = strings.Count(b.String(), "\n")
	_, _ = io.WriteString(s.out, b.String()+"\x1b[J")
}

func (s state) paint(text string) string {
	if os.Getenv("NO_COLOR") != "" {
		return text
	}
	const green, yellow, faint = 32, 33, 2
	return fmt.Sprintf("\x1b[%dm%s\x1b[0m", map[state]int{ready: green, starting: yellow, draining: yellow, gone: faint}[s], text)
}
