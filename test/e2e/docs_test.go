//go:build linux

package e2e

import (
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"sigs.k8s.io/yaml"
)

// The manual is tested by what its fenced blocks hold:
//
//   - Commands are run, in the order of their page (docs_run_test.go), and output
//     that is shown after "$ COMMAND" must appear. A page that needs more than a
//     cluster has a scene in docs_scenes_test.go.
//   - Commands that cannot run here follow the line <!-- not run: WHY -->. Like
//     those in the prose, they must name real subcommands, flags and make targets.
//   - Go is a piece of a file that is compiled, and YAML parses.
type block struct {
	line           int
	language, text string
	excused        bool
}

var (
	fencePattern   = regexp.MustCompile("(?ms)^( *<!-- not run: [^\n]+ -->\n+)? *```(\\w*)\n(.*?)^ *```$")
	spanPattern    = regexp.MustCompile("`([^`\n]+)`")
	commandPattern = regexp.MustCompile(`^ *(\$ |(\w+=\S+ )*(sudo|wherry|kubectl|helm|make|go|curl) )`)
)

// manual returns the text of each page, by its path in the repository.
func manual() map[string]string {
	paths, _ := fs.Glob(os.DirFS(root), "docs/*.md")
	pages := map[string]string{}
	for _, path := range append(paths, "README.md") {
		pages[path] = readText(filepath.Join(root, path))
	}
	return pages
}

func blocksOf(page string) (blocks []block) {
	for _, at := range fencePattern.FindAllStringSubmatchIndex(page, -1) {
		blocks = append(blocks, block{
			line: 1 + strings.Count(page[:at[4]], "\n"), excused: at[2] >= 0, language: page[at[4]:at[5]], text: page[at[6]:at[7]],
		})
	}
	return blocks
}

func (b block) isShell() bool {
	return slices.Contains([]string{"sh", "bash", "shell", "console"}, b.language) || commandPattern.MatchString(b.text)
}

// step is a command, and the lines of output that are shown for it.
type step struct {
	command string
	shown   []string
}

func (b block) steps() (steps []step) {
	prompts := strings.HasPrefix(strings.TrimSpace(b.text), "$ ")
	for line := range strings.Lines(strings.ReplaceAll(b.text, "\\\n", "")) {
		if command, prompted := strings.CutPrefix(strings.TrimSpace(line), "$ "); prompts && !prompted {
			steps[len(steps)-1].shown = append(steps[len(steps)-1].shown, command)
		} else {
			steps = append(steps, step{command: command})
		}
	}
	return steps
}

// invocations returns the words of each program that a line of shell runs.
func invocations(line string) (programs [][]string) {
	line, _, _ = strings.Cut(line, " # ")
	for _, part := range regexp.MustCompile(` \| | -- |;|&&|\$\(|\) `).Split(line+" ", -1) {
		words := strings.Fields(part)
		for len(words) > 0 && (words[0] == "sudo" || strings.Contains(words[0], "=")) {
			words = words[1:]
		}
		if len(words) > 1 && words[0] == "kubectl" && words[1] == "wherry" {
			words = words[1:]
		}
		if len(words) > 0 {
			programs = append(programs, append([]string{filepath.Base(words[0])}, words[1:]...))
		}
	}
	return programs
}

// vocabulary knows the real subcommands, flags and make targets.
type vocabulary struct {
	*cluster
	helps map[string]string
}

func (v vocabulary) help(path []string) string {
	key := strings.Join(path, " ")
	if v.helps[key] == "" {
		_, v.helps[key], _ = strings.Cut(v.must(v.run("", program(v.t, "wherry"), append(path, "--help")...)), "Usage:")
	}
	return v.helps[key]
}

// unknown returns the words in a line of shell that name nothing.
func (v vocabulary) unknown(line string) (words []string) {
	for _, p := range invocations(line) {
		switch args := p[1:]; p[0] {
		case "make":
			for _, target := range args {
				if !strings.Contains(target, "=") && !strings.Contains(readText(root+"/Makefile"), "\n"+target+":") {
					words = append(words, target)
				}
			}
		case "wherry":
			var path []string
			for ; len(args) > 0 && !strings.ContainsAny(args[0][:1], "-[") &&
				strings.Contains(v.help(path), " [command]"); args = args[1:] {
				if !strings.Contains(v.help(path), "\n  "+args[0]+" ") {
					if !strings.Contains(v.help(path), strings.Join(path, " ")+" NAME ") { // It takes a name, or a subcommand.
						words = append(words, args[0])
					}
					break
				}
				path = append(path, args[0])
			}
			for _, m := range regexp.MustCompile(`[ \[(](--?[a-z][a-z-]*)`).FindAllStringSubmatch(" "+strings.Join(args, " "), -1) {
				if !regexp.MustCompile(`(?m)^ +(-\w, )?` + m[1] + `[ ,]`).MatchString(v.help(path)) {
					words = append(words, m[1])
				}
			}
		}
	}
	return words
}

// squeeze makes text that differs only in its spacing equal.
func squeeze(text string) string { return strings.Join(strings.Fields(text), " ") }

func TestTheManualNamesWhatExists(t *testing.T) {
	v := vocabulary{plainCluster(t), map[string]string{}}
	got := v.unknown("sudo bin/wherry image lode | wherry up --nodes 2 --node=1 && A=$(make build bild) true")
	if !slices.Equal(got, []string{"lode", "--node", "bild"}) {
		t.Fatalf("of three mistakes, the check finds %q", got)
	}
	var compiled strings.Builder
	for _, pattern := range []string{"*.go", "wherrytest/*.go", "examples/*/*.go", "internal/*/*.go", "internal/*/*/*.go"} {
		files, _ := filepath.Glob(filepath.Join(root, pattern))
		for _, file := range files {
			compiled.WriteString(squeeze(readText(file)))
		}
	}

	for path, page := range manual() {
		var lines []string
		for _, span := range spanPattern.FindAllStringSubmatch(fencePattern.ReplaceAllString(page, ""), -1) {
			lines = append(lines, span[1])
		}
		for _, b := range blocksOf(page) {
			switch {
			case b.isShell():
				for _, s := range b.steps() {
					lines = append(lines, s.command)
				}
			case b.language == "go" && !strings.Contains(compiled.String(), squeeze(b.text)):
				t.Errorf("%s:%d: this is not a piece of any Go file", path, b.line)
			case b.language == "yaml":
				if _, err := yaml.YAMLToJSONStrict([]byte(b.text)); err != nil {
					t.Errorf("%s:%d: %v", path, b.line, err)
				}
			}
		}
		for _, line := range lines {
			if words := v.unknown(line); words != nil {
				t.Errorf("%s: there is no %q, in `%s`", path, words, line)
			}
		}
	}
}

var (
	linkPattern    = regexp.MustCompile(`\]\(([^)#:]*)(?:#([^)]+))?\)`)
	headingPattern = regexp.MustCompile(`(?m)^#+ (.*)$`)
	notInAnchors   = regexp.MustCompile(`[^\w -]`)
)

// anchorsOf returns the names that GitHub gives a page's headings.
func anchorsOf(page string) (anchors []string) {
	for _, heading := range headingPattern.FindAllStringSubmatch(fencePattern.ReplaceAllString(page, ""), -1) {
		anchors = append(anchors, strings.ReplaceAll(notInAnchors.ReplaceAllString(strings.ToLower(heading[1]), ""), " ", "-"))
	}
	return anchors
}

func TestTheManualsLinksLeadSomewhere(t *testing.T) {
	pages := manual()
	for path, page := range pages {
		if path != "README.md" && !strings.Contains(pages["README.md"], "]("+path+")") {
			t.Errorf("the README does not list %s", path)
		}
		for _, link := range linkPattern.FindAllStringSubmatch(fencePattern.ReplaceAllString(page, ""), -1) {
			target, anchor := path, link[2]
			if link[1] != "" {
				target = filepath.Join(filepath.Dir(path), link[1])
			}
			if _, err := os.Stat(filepath.Join(root, target)); err != nil {
				t.Errorf("%s: %v", path, err)
			} else if anchor != "" && !slices.Contains(anchorsOf(pages[target]), anchor) {
				t.Errorf("%s: %s has no heading for #%s", path, target, anchor)
			}
		}
	}
}
