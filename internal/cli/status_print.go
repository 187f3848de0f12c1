package cli

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/util/duration"

	"github.com/wherry-k8s/wherry/internal/base/history"
	"github.com/wherry-k8s/wherry/internal/client/ops"
	"github.com/wherry-k8s/wherry/internal/client/terminal"
	"github.com/wherry-k8s/wherry/internal/objects"
)

const (
	sparkCells = 12
	// From these shares on, errors and the use of a machine are shown in red.
	manyErrors, nearlyFull = 0.01, 0.9
)

func plainCell(text string) terminal.Line { return terminal.Text(0, text) }

func statusLines(s *ops.Status) (lines []terminal.Line) {
	for _, part := range [][]terminal.Line{applicationLines(s), machineLines(s), upkeepLines(s), problemLines(s)} {
		if len(lines) > 0 && len(part) > 0 {
			lines = append(lines, nil)
		}
		lines = append(lines, part...)
	}
	return lines
}

func applicationLines(s *ops.Status) []terminal.Line {
	if len(s.Applications) == 0 {
		where := "The cluster"
		if s.Namespace != "" {
			where = "The namespace " + s.Namespace
		}
		return []terminal.Line{plainCell(where + " has no application. `wherry deploy -f FILE` makes one.")}
	}
	var rows [][]terminal.Line
	finished := 0
	for _, app := range s.Applications {
		if app.State == ops.Completed && app.Kind != "CronJob" {
			finished++
		} else {
			rows = append(rows, applicationRow(s, app))
		}
	}
	lines := terminal.Table([]string{
		"NAMESPACE", "APPLICATION", "STATE", "READY", "REV", "REQ/S", "LAST HOUR", "ERRORS", "P95", "MEMORY", "LAST HOUR", "VOLUMES",
		"ADDRESS",
	}, rows)
	if finished > 0 {
		lines = append(lines, terminal.Text(terminal.Faint, fmt.Sprintf("Completed Jobs and pods, not listed: %d", finished)))
	}
	return lines
}

func applicationRow(s *ops.Status, app *ops.Application) []terminal.Line {
	var namespace, ready, revision, rate, errors, latency, memory, volumes, address terminal.Line
	if s.Namespace == "" {
		namespace = plainCell(app.Namespace)
	}
	if app.Pods != nil {
		ready = plainCell(fmt.Sprintf("%d/%d", app.Pods.Ready, app.Pods.Desired))
	}
	if app.Revision > 0 {
		revision = plainCell(fmt.Sprint(app.Revision))
	}
	now := cmp.Or(app.Now, &history.Point{})
	if now.Requests > 0 {
		rate, latency = plainCell(rounded(now.Requests)), plainCell(seconds(now.P95))
		errors = terminal.Text(redIf(failing(*now)), rounded(100*now.Failures/now.Requests)+"%")
	}
	if now.Memory > 0 {
		memory = plainCell(terminal.Size(int64(now.Memory)))
	}
	if now.Disk > 0 {
		volumes = plainCell(terminal.Size(int64(now.Disk)))
	}
	if len(app.Addresses) > 0 {
		address = plainCell(app.Addresses[0])
	}
	if more := len(app.Addresses) - 1; more > 0 {
		address = append(address, terminal.Span{Colour: terminal.Faint, Text: fmt.Sprintf(" +%d", more)})
	}
	colours := map[ops.State]terminal.Colour{
		ops.Ready: terminal.Green, ops.Failing: terminal.Red, ops.Starting: terminal.Yellow, ops.Canary: terminal.Yellow,
	}
	return []terminal.Line{
		namespace, plainCell(objectName(app.Subject)), terminal.Text(colours[app.State], string(app.State)), ready, revision,
		rate, sparkline(s.History, app.Points, requestsOf, 0, failing), errors, latency,
		memory, sparkline(s.History, app.Points, memoryOf, 0, nil), volumes, address,
	}
}

func requestsOf(p history.Point) float32 { return p.Requests }
func memoryOf(p history.Point) float32   { return p.Memory }
func failing(p history.Point) bool       { return p.Failures > 0 && p.Failures >= manyErrors*p.Requests }

func objectName(s history.Subject) string { return strings.ToLower(s.Kind) + "/" + s.Name }

func redIf(wrong bool) terminal.Colour {
	if wrong {
		return terminal.Red
	}
	return 0
}

// rounded never makes a zero of what is more.
func rounded(value float32) string {
	switch {
	case value == 0 || value >= 10:
		return fmt.Sprintf("%.0f", value)
	case value < 0.1:
		return "<0.1"
	}
	return fmt.Sprintf("%.1f", value)
}

func seconds(value float32) string {
	if value < 1 {
		return rounded(value*1000) + " ms"
	}
	return rounded(value) + " s"
}

// sparkline draws the highest value of each part of the frame, against top or else the highest of all. Where there is none it has a dot.
func sparkline(frame *history.Frame, points []history.Point, of func(history.Point) float32, top float32, wrong func(history.Point) bool) (
	line terminal.Line,
) {
	if frame == nil || frame.To <= frame.From || !slices.ContainsFunc(points, func(p history.Point) bool { return of(p) > 0 }) {
		return nil
	}
	var cells [sparkCells]struct {
		value        float32
		known, isRed bool
	}
	for _, p := range points {
		cell := &cells[min(max(p.At-frame.From, 0)*sparkCells/(frame.To-frame.From), sparkCells-1)]
		cell.value, cell.known, cell.isRed = max(cell.value, of(p)), true, cell.isRed || wrong != nil && wrong(p)
		top = max(top, cell.value)
	}
	bars := []rune("▁▂▃▄▅▆▇")
	for _, cell := range cells {
		span := terminal.Span{Colour: terminal.Faint, Text: "·"}
		if cell.known {
			span = terminal.Span{Colour: redIf(cell.isRed), Text: string(bars[int(cell.value/top*float32(len(bars)-1)+0.5)])}
		}
		line = append(line, span)
	}
	return line
}

func machineLines(s *ops.Status) []terminal.Line {
	share := func(used float32, of int64) terminal.Line {
		if used == 0 {
			return nil
		}
		return terminal.Text(redIf(used >= nearlyFull*float32(of)), terminal.Size(int64(used))+" of "+terminal.Size(of))
	}
	var rows [][]terminal.Line
	for _, m := range s.Machines {
		state, now := terminal.Text(terminal.Green, "Ready"), cmp.Or(m.Now, &history.Point{})
		if !m.Ready {
			state = terminal.Text(terminal.Red, "NotReady")
		}
		var cpu terminal.Line
		if m.Now != nil {
			cpu = plainCell(fmt.Sprintf("%.2f of %g", now.CPU, m.CPU))
		}
		rows = append(rows, []terminal.Line{
			plainCell(m.Name), state, cpu, share(now.Memory, m.Memory), sparkline(s.History, m.Points, memoryOf, float32(m.Memory), nil),
			share(now.Disk, m.Disk),
		})
	}
	return terminal.Table([]string{"NODE", "STATE", "CORES", "MEMORY", "LAST HOUR", "DISK"}, rows)
}

func upkeepLines(s *ops.Status) []terminal.Line {
	var rows [][]terminal.Line
	section := func(title string, lines ...terminal.Line) {
		for _, line := range lines {
			rows = append(rows, []terminal.Line{terminal.Text(terminal.Faint, title), line})
			title = ""
		}
	}
	var holders []string
	ports := map[string][]string{}
	for _, p := range s.Ports {
		if ports[p.Holder] == nil {
			holders = append(holders, p.Holder)
		}
		ports[p.Holder] = append(ports[p.Holder], strings.TrimSuffix(fmt.Sprintf("%d/%s", p.Number, p.Protocol), "/TCP"))
	}
	var open []terminal.Line
	for _, holder := range holders {
		open = append(open, plainCell(strings.Join(ports[holder], ", ")+" for "+holder))
	}
	section("Open ports", open...)
	section("Certificates", certificateLines(s.Certificates)...)
	if s.Backup != nil {
		section("Last backup", backupLine(s.Backup))
	}
	var omitted []terminal.Line
	for _, what := range s.Omitted {
		omitted = append(omitted, plainCell(what))
	}
	section("Left out", omitted...)
	return terminal.Table(nil, rows)
}

func certificateLines(all []ops.Certificate) (lines []terminal.Line) {
	for _, c := range all {
		name, left := fmt.Sprintf("secret/%s in %s", c.Secret, c.Namespace), time.Until(c.Expires)
		switch {
		case left < 0:
			lines = append(lines, terminal.Text(terminal.Red, name+" expired "+ago(c.Expires)))
		case c.Soon:
			lines = append(lines, terminal.Text(terminal.Yellow, name+" expires in "+duration.HumanDuration(left)))
		}
	}
	if len(lines) == 0 && len(all) > 0 {
		return []terminal.Line{plainCell("none is near expiry; the next expires in " + duration.HumanDuration(time.Until(all[0].Expires)))}
	}
	return lines
}

func ago(t time.Time) string { return duration.HumanDuration(max(time.Since(t), 0)) + " ago" }

func backupLine(b *ops.Backup) terminal.Line {
	var text string
	switch b.Outcome {
	case "None":
		return terminal.Text(terminal.Yellow, "none yet: `wherry backup --full FILE` takes one")
	case objects.BackupSucceeded:
		return plainCell("succeeded " + ago(b.Started))
	case objects.BackupUnfinished:
		text = "began " + ago(b.Started) + ", and has not finished"
	case objects.BackupPartial:
		text = "is incomplete, from " + ago(b.Started) + ": " + b.Message
	default:
		text = "failed " + ago(b.Started) + ": " + b.Message
	}
	if b.LastSuccess.IsZero() {
		return terminal.Text(terminal.Red, text+"; none has succeeded")
	}
	return terminal.Text(terminal.Red, text+"; the last to succeed was "+ago(b.LastSuccess))
}

func problemLines(s *ops.Status) (lines []terminal.Line) {
	for _, p := range s.Problems {
		name, colour := objectName(p.Subject), terminal.Red
		if s.Namespace == "" && p.Namespace != "" {
			name += " in " + p.Namespace
		}
		if p.Notice {
			colour = terminal.Yellow
		}
		lines = append(lines, terminal.Line{{Colour: colour, Text: name}, {Text: ": " + p.Cause}})
		if p.Remedy != "" {
			lines = append(lines, terminal.Text(terminal.Faint, "  remedy: "+p.Remedy))
		}
	}
	return lines
}
