//go:build linux

package e2e

import (
	"context"
	"fmt"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"
)

// page is a reader who types the commands of one page of the manual: as root, in
// a checkout, on a machine whose /var/lib/wherry is the cluster's data directory.
type page struct {
	*cluster
	path, checkout string
	unread         []block
	env            []string
}

func TestTheManualsCommandsWork(t *testing.T) {
	pages := manual()
	for _, path := range slices.Sorted(maps.Keys(pages)) {
		blocks := slices.DeleteFunc(blocksOf(pages[path]), func(b block) bool { return b.excused || !b.isShell() })
		if len(blocks) == 0 && scenes[path] == nil {
			continue
		}
		t.Run(filepath.Base(path), func(t *testing.T) {
			p := newPage(t, path, blocks)
			if scene := scenes[path]; scene != nil {
				scene(p)
			} else if !slices.ContainsFunc(blocks, block.staysInTheForeground) {
				p.simulate()
			}
			for len(p.unread) > 0 {
				p.follow("")
			}
		})
	}
}

func newPage(t *testing.T, path string, blocks []block) *page {
	p := &page{cluster: newCluster(t), path: path, unread: blocks}
	p.kubeconfig, p.checkout = filepath.Join(p.dataDir, "kubeconfig"), p.must(filepath.Abs(root))
	for _, dir := range []string{"data", "bin", "upper", "work"} {
		p.must("", os.Mkdir(filepath.Join(p.home, dir), 0o700))
	}
	p.must("", os.Symlink(program(t, "wherry"), p.home+"/bin/wherry"))
	p.standIn("sudo", `exec env "$@"`)
	p.env = append(p.environment(), "PATH="+p.home+"/bin:"+p.checkout+"/bin:"+os.Getenv("PATH"),
		"XDG_CONFIG_HOME="+p.must(os.UserConfigDir()))
	for _, name := range []string{"GOCACHE", "GOMODCACHE"} { // they would move with HOME
		value, err := exec.Command("go", "env", name).Output()
		p.env = append(p.env, name+"="+p.must(strings.TrimSpace(string(value)), err))
	}

	p.mount("overlay", p.checkout, "overlay", 0, fmt.Sprintf("lowerdir=%s,upperdir=%s/upper,workdir=%[2]s/work", p.checkout, p.home))
	p.mount("tmpfs", "/var/lib", "tmpfs", 0, "")
	p.must("", os.Symlink(p.dataDir, "/var/lib/wherry")) // a node's cgroups are named for the real path, which no other has
	t.Cleanup(func() { p.stop(); p.wherry("reset", "--yes") })
	return p
}

// mount lasts until the page's test ends.
func (p *page) mount(source, target, kind string, flags uintptr, options string) {
	p.must("", syscall.Mount(source, target, kind, flags, options))
	p.t.Cleanup(func() { p.must("", syscall.Unmount(target, syscall.MNT_DETACH)) })
}

// blocks returns all of the page's blocks in a language, whether or not they are run.
func (p *page) blocks(language string) []block {
	return slices.DeleteFunc(blocksOf(manual()[p.path]), func(b block) bool { return b.language != language })
}

// standIn puts a script on the reader's PATH.
func (p *page) standIn(name, script string) {
	p.must("", os.WriteFile(filepath.Join(p.home, "bin", name), []byte("#!/bin/sh\n"+script+"\n"), 0o755))
}

// write makes a file in the reader's directory.
func (p *page) write(name, content string) {
	p.must("", os.WriteFile(filepath.Join(p.checkout, name), []byte(content), 0o600))
}

// simulate starts a cluster with a simulated node.
func (p *page) simulate() {
	p.flags = []string{"--runtime", "simulated"}
	p.start()
}

// next takes the page's next block, which must hold phrase.
func (p *page) next(phrase string) block {
	p.t.Helper()
	if len(p.unread) == 0 || !strings.Contains(p.unread[0].text, phrase) {
		p.t.Fatalf("the scene of %s expects a block with %q next, and these are left: %+v", p.path, phrase, p.unread)
	}
	b := p.unread[0]
	p.unread = p.unread[1:]
	return b
}

// follow runs the next block, and returns its output.
func (p *page) follow(phrase string) string {
	p.t.Helper()
	return p.must(p.attempt(p.next(phrase)))
}

// await runs the next block until it gives what the page shows.
func (p *page) await(phrase string) {
	p.t.Helper()
	b := p.next(phrase)
	eventually(p.t, func() error { _, err := p.attempt(b); return err })
}

// varying matches what differs from one run to the next: ages, and generated names.
var varying = regexp.MustCompile(`\b(\d+[smhd])+\b|-[bcdf-hj-np-tv-z0-9]{5,10}\b`)

func (p *page) attempt(b block) (output string, err error) {
	for _, s := range b.steps() {
		if s.staysInTheForeground() {
			p.foreground(s.command)
			continue
		}
		out, err := p.enter(s.command)
		if slices.ContainsFunc(s.shown, func(line string) bool { return strings.HasPrefix(line, "error: ") }) {
			err = nil
		}
		rest := varying.ReplaceAllString(squeeze(out), "*")
		for _, line := range s.shown {
			var found bool
			_, rest, found = strings.Cut(rest, varying.ReplaceAllString(squeeze(line), "*"))
			if !found && err == nil {
				err = fmt.Errorf("the page shows %q, and the output is:\n%s", line, out)
			}
		}
		output += out
		if err != nil {
			return output, fmt.Errorf("%s:%d: %w\n(a block that cannot run in a test follows the line <!-- not run: WHY -->)",
				p.path, b.line, err)
		}
	}
	return output, nil
}

func (p *page) shell(ctx context.Context, script string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, "bash", "-e", "-o", "pipefail", "-c", script)
	cmd.Dir, cmd.Env, cmd.WaitDelay = p.checkout, p.env, time.Second
	cmd.Stdin = strings.NewReader("yes\n")
	return cmd
}

// enter runs a line of shell. Later ones keep its variables.
func (p *page) enter(line string) (string, error) {
	ctx, cancel := context.WithTimeout(p.t.Context(), 5*patience) // it may compile
	defer cancel()
	out, err := p.shell(ctx, "set -a\n"+line+"\nenv -0 >~/env").CombinedOutput()
	if err != nil {
		return string(out), fmt.Errorf("%s: %w\n%s", line, err, out)
	}
	p.env = strings.Split(strings.TrimSuffix(readText(p.home+"/env"), "\x00"), "\x00")
	return string(out), nil
}

func (s step) staysInTheForeground() bool {
	return slices.ContainsFunc(invocations(s.command), func(p []string) bool { return len(p) > 1 && p[0] == "wherry" && p[1] == "up" })
}

// foreground runs a server as if in another terminal, in place of the last, until it is ready.
func (p *page) foreground(line string) {
	p.t.Helper()
	p.stop()
	before := strings.Count(p.serverLog(), "msg=ready")
	server := p.shell(context.Background(), "exec env "+line)
	p.serve(server, server.Start, func() bool { return strings.Count(p.serverLog(), "msg=ready") > before })
}

func (b block) staysInTheForeground() bool {
	return slices.ContainsFunc(b.steps(), step.staysInTheForeground)
}
