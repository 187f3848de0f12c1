package cli

import (
	"fmt"
	"io"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/wherry-k8s/wherry/internal/client/terminal"
	"github.com/wherry-k8s/wherry/internal/server/backup"
)

// progress shows on a terminal how much of a backup has been read.
type progress struct {
	from   io.Reader
	screen *terminal.Screen
	// Nothing is drawn until there is a what, so a question can come first.
	verb, what string
	bytes      int64
	drawn      time.Time
}

func newProgress(from io.Reader, screen *terminal.Screen, verb string) *progress {
	return &progress{from: from, screen: screen, verb: verb}
}

func (p *progress) open() (*backup.Reader, error) {
	r, err := backup.NewReader(p)
	if err == nil {
		r.Entering = func(what string) { p.what = what }
	}
	return r, err
}

func (p *progress) Read(data []byte) (int, error) {
	if p.what != "" && time.Since(p.drawn) > 100*time.Millisecond {
		p.screen.Draw([]terminal.Line{{{Text: fmt.Sprintf("%s %s: %s so far", p.verb, p.what, terminal.Size(p.bytes))}}})
		p.drawn = time.Now()
	}
	n, err := p.from.Read(data)
	p.bytes += int64(n)
	return n, err
}

func (p *progress) end() {
	if !p.drawn.IsZero() {
		p.screen.Draw(nil)
	}
}

func summarize(c backup.Contents) string {
	var bytes int64
	var pause time.Duration
	for _, w := range c.Wholes {
		bytes, pause = bytes+w.Bytes, max(pause, w.Pause)
	}
	text := fmt.Sprintf("%s, %s and %s of %s",
		terminal.Count(c.Objects, "object"), terminal.Count(len(c.Images), "image"),
		terminal.Count(len(c.Wholes), "volume"), terminal.Size(bytes))
	if pause > 0 {
		text += fmt.Sprintf("; the longest pause was %v", max(pause.Round(time.Millisecond), time.Millisecond))
	}
	return text
}

func sayGaps(screen *terminal.Screen, c backup.Contents) {
	for _, gap := range c.Gaps {
		screen.Say("warning: the backup lacks %s: %s", gap.What, gap.Why)
	}
}

// printContents lists a backup that has been read to its end.
func printContents(screen *terminal.Screen, c backup.Contents) {
	if !c.Full() {
		screen.Say("The backup is whole. It holds %s, and no volumes or images.", terminal.Count(c.Objects, "object"))
		return
	}
	var text strings.Builder
	table := tabwriter.NewWriter(&text, 0, 0, 3, ' ', 0)
	fmt.Fprintln(table, "NODE\tCONTENT\tFILES\tSIZE")
	for _, v := range c.Volumes {
		if w, ok := c.Wholes[v.Name]; ok {
			fmt.Fprintf(table, "%s\t%s\t%d\t%s\n", v.Node, v, w.Files, terminal.Size(w.Bytes))
		}
	}
	for _, image := range c.Images {
		for _, name := range image.Names {
			fmt.Fprintf(table, "%s\timage %s\t\t\n", image.Node, name)
		}
	}
	_ = table.Flush() // to memory
	for line := range strings.Lines(text.String()) {
		screen.Say("%s", strings.TrimSpace(line))
	}
	sayGaps(screen, c)
	screen.Say("The backup is whole. Wherry %s made it at %s, with %s.", c.Wherry, c.Time.Format(time.RFC3339), summarize(c))
}
