// Package terminal writes for people: a picture that changes in place on a
// terminal, and plain lines elsewhere. Text never becomes control codes.
package terminal

import (
	"fmt"
	"io"
	"math"
	"os"
	"strconv"
	"strings"
	"sync"
	"unicode"

	"golang.org/x/term"
)

// Plain spells out whatever in text a terminal would obey, except newlines and tabs.
func Plain(text string) string {
	var b strings.Builder
	for _, r := range strings.ReplaceAll(text, "\r\n", "\n") {
		if r != '\n' && r != '\t' && (unicode.IsControl(r) || unicode.Is(unicode.Bidi_Control, r)) {
			b.WriteString(strings.Trim(strconv.QuoteRuneToASCII(r), "'"))
		} else {
			b.WriteRune(r)
		}
	}
	return b.String()
}

// A Colour is a way to show text. The zero value is the terminal's own.
type Colour int

// The colours, by their numbers in ECMA-48.
const (
	Faint  Colour = 2
	Red    Colour = 31
	Green  Colour = 32
	Yellow Colour = 33
)

// A Span is text of one colour.
type Span struct {
	Colour Colour
	Text   string
}

// A Line is one row of a picture.
type Line []Span

// A Screen is a stream of lines, with a picture below the last of them if it is
// a terminal. It is safe for concurrent use.
type Screen struct {
	out    io.Writer
	size   func() (width, height int) // nil unless out is a terminal
	colour bool

	mu    sync.Mutex
	drawn int // rows of the picture above the cursor
}

// New returns a screen that writes to out, and honours NO_COLOR and TERM=dumb.
func New(out io.Writer) *Screen {
	s := &Screen{out: out, colour: os.Getenv("NO_COLOR") == ""}
	if f, ok := out.(*os.File); ok && term.IsTerminal(int(f.Fd())) && os.Getenv("TERM") != "dumb" {
		s.size = func() (int, int) {
			if width, height, err := term.GetSize(int(f.Fd())); err == nil && width > 1 && height > 2 {
				return width, height
			}
			return math.MaxInt, math.MaxInt
		}
	}
	return s
}

// Live reports whether pictures are shown.
func (s *Screen) Live() bool { return s.size != nil }

// Say prints a line. A picture above it stays as it is.
func (s *Screen) Say(format string, args ...any) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.drawn = 0
	_, _ = io.WriteString(s.out, Plain(fmt.Sprintf(format, args...))+"\n")
}

// Draw replaces the picture, and with no lines removes it. It cuts what does not
// fit, since the cursor could not return over rows that wrapped or scrolled away.
func (s *Screen) Draw(lines []Line) {
	if !s.Live() {
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	width, height := s.size()
	if len(lines) >= height {
		lines = append(lines[:height-2:height-2], Line{{Faint, fmt.Sprintf("and %d more lines", len(lines)-height+2)}})
	}
	var b strings.Builder
	if s.drawn > 0 {
		fmt.Fprintf(&b, "\r\x1b[%dA", s.drawn)
	}
	for _, line := range lines {
		b.WriteString(s.render(line, width-1) + "\x1b[K\n")
	}
	s.drawn = len(lines)
	_, _ = io.WriteString(s.out, b.String()+"\x1b[J")
}

// Print is Say for whole lines, which have their colours on a terminal.
func (s *Screen) Print(lines []Line) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.drawn = 0
	for _, line := range lines {
		_, _ = io.WriteString(s.out, strings.TrimRight(s.render(line, math.MaxInt), " ")+"\n")
	}
}

// render returns as much of a line as fits in room columns.
func (s *Screen) render(line Line, room int) string {
	var b strings.Builder
	for _, span := range line {
		var text string
		text, room = cut(strings.NewReplacer("\n", " ", "\t", " ").Replace(Plain(span.Text)), room)
		if s.Live() && s.colour && span.Colour != 0 && text != "" {
			text = fmt.Sprintf("\x1b[%dm%s\x1b[0m", span.Colour, text)
		}
		b.WriteString(text)
	}
	return b.String()
}

// cut returns as much of text as fits in room columns, and the columns left. It
// takes every character past the box drawings and shapes to be two columns wide.
func cut(text string, room int) (string, int) {
	for i, r := range text {
		room--
		if r >= 0x2600 {
			room--
		}
		if room < 0 {
			return text[:i], 0
		}
	}
	return text, room
}
