//go:build linux && upgrade

package e2e

import (
	"regexp"
	"slices"
	"strings"
	"testing"
)

// TestEveryCommandOfTheReleaseStays compares the two binaries' help.
func TestEveryCommandOfTheReleaseStays(t *testing.T) {
	c := newCluster(t)
	was, now := surface(c, *releasedBinary), surface(c, program(t, "wherry"))
	for _, known := range []string{"wherry up --data-dir string", "wherry deploy -f", "wherry image list alias ls", "wherry token revoke"} {
		if !slices.Contains(was, known) {
			t.Errorf("the release's help was misread: %q is not in %q", known, was)
		}
	}
	for _, item := range was {
		if !slices.Contains(now, item) {
			t.Errorf("%s is gone", item)
		}
	}
	t.Logf("the release has %d commands, aliases and flags", len(was))
}

var (
	flagLine    = regexp.MustCompile(`^ +(?:(-\w), )?(--[\w-]+(?: \S+)?)`)
	commandLine = regexp.MustCompile(`^  [a-z-]+ +[A-Z][a-z]`)
)

// surface lists the aliases and the flags of a command, with their types, and then all of its subcommands and theirs.
func surface(c *cluster, binary string, command ...string) []string {
	name := strings.Join(append([]string{"wherry"}, command...), " ")
	items, heading := []string{name}, ""
	for line := range strings.Lines(c.must(c.run("", binary, slices.Concat(command, []string{"--help"})...))) {
		words, flag := strings.Fields(strings.ReplaceAll(line, ",", "")), flagLine.FindStringSubmatch(line)
		switch {
		case len(words) == 0:
		case !strings.HasPrefix(line, " "):
			heading = strings.TrimSpace(line)
		case heading == "Aliases:":
			for _, alias := range words {
				items = append(items, name+" alias "+alias)
			}
		case strings.HasSuffix(heading, "Flags:"):
			if flag != nil {
				items = append(items, name+" "+flag[2], strings.TrimSpace(name+" "+flag[1]))
			}
		case commandLine.MatchString(line):
			items = append(items, surface(c, binary, slices.Concat(command, words[:1])...)...)
		}
	}
	slices.Sort(items)
	return slices.Compact(items)
}
