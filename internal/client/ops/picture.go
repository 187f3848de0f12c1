package ops

import (
	"fmt"
	"slices"
	"strings"

	"github.com/wherry-k8s/wherry/internal/client/terminal"
	"github.com/wherry-k8s/wherry/internal/objects"
)

// barWidth is the most cells that a bar has. Up to that, a cell is a pod.
const barWidth = 24

// show draws the rollouts, or where nothing can be drawn says what has changed.
func (c *Client) show(rollouts []*rollout, quiet bool) {
	var lines []terminal.Line
	for _, r := range rollouts {
		if c.out.Live() {
			lines = append(lines, r.picture(len(rollouts) > 1)...)
			continue
		}
		if quiet || r.over || r.failed || !r.observed() || r.current == nil {
			continue
		}
		now := [3]string{r.summary()}
		if r.done() {
			now[0] += "; waiting for them to settle"
		}
		// Causes name addresses and pods, so only a new kind of obstacle earns a line.
		if o := r.obstacle; o != nil && o.Reason != starting {
			now[1] = o.Reason
		}
		if now[0] != r.said[0] {
			c.out.Say("%s: %s", r.ref, now[0])
		}
		if now[1] != r.said[1] && now[1] != "" {
			c.out.Say("%s: waiting: %s", r.ref, r.obstacle.Cause)
		}
		if trial := r.trialLines(); len(trial) > 0 {
			now[2] = fmt.Sprint(trial[0], len(trial) > 1)
			if now[2] != r.said[2] {
				c.out.Say("%s: %s", r.ref, strings.Join(trial, "; "))
			}
		}
		r.said = now
	}
	c.out.Draw(lines)
}

// summary returns a text such as "2 of 3 pods ready at revision 4, 1 old".
func (s *state) summary() string {
	if s.Kind == "Job" && s.done() {
		return "it has completed"
	} else if s.Kind == "Job" {
		return "it has not completed"
	}
	var now int32
	if s.current != nil {
		now = s.current.tally().ready
	}
	text := fmt.Sprintf("%d of %s ready", now, terminal.Count(s.desired(), "pod"))
	if s.current != nil && s.current.number > 0 {
		text += fmt.Sprintf(" at revision %d", s.current.number)
	}
	if s.current != nil && slices.ContainsFunc(s.current.pods, objects.PodAsleep) {
		awake := len(slices.DeleteFunc(slices.Clone(s.current.pods), objects.PodAsleep))
		text += fmt.Sprintf(", %d asleep", len(s.current.pods)-awake)
	}
	if old := s.oldPods(); old > 0 {
		text += fmt.Sprintf(", %d old", old)
	}
	return text
}

// picture returns a title, a bar for each revision that has pods, and the obstacle.
// A rollout that is over, and is one of several, keeps only its title.
func (r *rollout) picture(several bool) []terminal.Line {
	title := terminal.Line{{Text: r.ref.String() + "  "}, {Colour: terminal.Faint, Text: r.summary()}}
	if r.over {
		title[1].Colour = terminal.Green
	} else if r.done() {
		title[1].Text += ", settling"
	}
	lines := []terminal.Line{title}
	if r.over && several {
		return lines
	}
	for _, rev := range slices.Backward(r.revisions) {
		if n := rev.tally(); rev == r.current || n != (tally{}) {
			lines = append(lines, bar(rev, n, r.desired()))
		}
	}
	for _, text := range r.trialLines() {
		lines = append(lines, terminal.Line{{Text: "  " + text}})
	}
	if o := r.obstacle; o != nil && o.Reason != starting {
		colour := terminal.Yellow
		if o.fatal || o.crashes > 0 {
			colour = terminal.Red
		}
		lines = append(lines, terminal.Line{{Colour: colour, Text: "  ! " + o.Cause}})
	}
	return lines
}

func bar(rev *revision, n tally, desired int32) terminal.Line {
	line := terminal.Line{{Text: "  "}}
	if rev.number > 0 {
		line[0].Text = fmt.Sprintf("  rev %-3d ", rev.number)
	}
	whole := int(max(desired, n.ready+n.starting+n.draining, 1))
	width := min(whole, barWidth)
	var words []string
	var pods, cells int
	parts := []struct {
		pods       int32
		name, cell string
		colour     terminal.Colour
	}{
		{n.ready, "ready", "█", terminal.Green},
		{n.starting, "starting", "▒", terminal.Yellow},
		{n.draining, "draining", "░", terminal.Faint},
	}
	for _, part := range parts {
		if part.pods > 0 {
			pods += int(part.pods)
			end := (pods*width + whole - 1) / whole
			line = append(line, terminal.Span{Colour: part.colour, Text: strings.Repeat(part.cell, end-cells)})
			words = append(words, fmt.Sprint(part.pods, " ", part.name))
			cells = end
		}
	}
	return append(line,
		terminal.Span{Colour: terminal.Faint, Text: strings.Repeat("·", width-cells)},
		terminal.Span{Text: fmt.Sprintf("  %-22s ", strings.Join(words, ", "))},
		terminal.Span{Colour: terminal.Faint, Text: strings.Join(images(rev.template), ", ")})
}
