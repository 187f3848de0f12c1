package compose

import (
	"errors"
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"unicode/utf16"

	"github.com/google/go-cmp/cmp"
	"github.com/rogpeppe/go-internal/txtar"
	"k8s.io/apimachinery/pkg/api/resource"
	"sigs.k8s.io/yaml"
)

var update = flag.Bool("update", false, "rewrite the expected output in testdata")

// convert returns the warnings, and then the error or the objects, of the project in the working directory.
func convert(t testing.TB, target Target, paths ...string) string {
	files, _, err := Find(paths, nil)
	if err != nil || len(files) == 0 {
		return fmt.Sprintln("no compose file:", err)
	}
	p, err := Load(t.Context(), files)
	if err != nil {
		return fmt.Sprintln("error:", err)
	}
	target.Namespace, target.Images = p.Namespace(), p.Unbuilt()
	objects, err := p.Convert(target)
	var out strings.Builder
	for _, warning := range p.NewWarnings() {
		fmt.Fprintln(&out, "warning:", warning)
	}
	if err != nil {
		fmt.Fprintln(&out, "error:", err)
	}
	for _, obj := range objects {
		text, err := yaml.Marshal(obj.Object)
		if err != nil {
			t.Fatal(err)
		}
		fmt.Fprintf(&out, "--- # %s\n%s", obj.Position(""), text)
	}
	return out.String()
}

// enter makes a project named shop of some files, and changes to its directory.
func enter(t testing.TB, files map[string]string) {
	dir := filepath.Join(t.TempDir(), "shop")
	for name, content := range files {
		path, mode := filepath.Join(dir, name), os.FileMode(0o644)
		if strings.HasSuffix(name, ".sh") {
			mode = 0o755
		}
		err := errors.Join(os.MkdirAll(filepath.Dir(path), 0o755), os.WriteFile(path, []byte(content), mode), os.Chmod(path, mode))
		if err != nil {
			t.Fatal(err)
		}
	}
	t.Chdir(dir)
}

// Each archive in testdata is a project, and what comes of it. Its first line gives the paths for -f.
func TestProjects(t *testing.T) {
	paths, _ := filepath.Glob("testdata/*.txtar")
	for _, path := range paths {
		t.Run(filepath.Base(path), func(t *testing.T) {
			path, _ := filepath.Abs(path)
			archive, err := txtar.ParseFile(path)
			if err != nil {
				t.Fatal(err)
			}
			files := map[string]string{}
			for _, f := range archive.Files {
				files[f.Name] = string(f.Data)
			}
			enter(t, files)
			first, _, _ := strings.Cut(string(archive.Comment), "\n")
			got := convert(t, Target{}, strings.Fields(first)...)
			if *update {
				archive.Files[len(archive.Files)-1].Data = []byte(got)
				if err := os.WriteFile(path, txtar.Format(archive), 0o644); err != nil {
					t.Fatal(err)
				}
			} else if diff := cmp.Diff(files["want"], got); diff != "" {
				t.Error(diff)
			}
		})
	}
}

func TestWhatIsRefusedOrWarnedOf(t *testing.T) {
	existing := Target{Claims: map[string]resource.Quantity{"folder-site": resource.MustParse("20Gi")}}
	for _, c := range []struct {
		service, rest string
		target        Target
		want          string
	}{
		{service: "imag: x", want: `error: compose.yaml:4: services.web.imag: unknown field: did you mean "image"?`},
		{service: "network_mode: none", want: `error: compose.yaml:4: services.web.network_mode: "none" is not supported`},
		{service: "networks: [back]", rest: "networks: {back: {internal: true}}", want: "error: compose.yaml:5: networks.back.internal:"},
		{service: "runtime: runsc", want: "error: compose.yaml:4: services.web.runtime: is not supported"},
		{service: "security_opt: [seccomp=strict.json]", want: "error: compose.yaml:4: services.web.security_opt.seccomp=strict.json:"},
		{service: "user: ${NO_SUCH_USER}:staff", want: "error: compose.yaml:4: services.web.user: \":staff\" names no user"},
		{service: "user: $NO_SUCH_USER", want: "warning: compose.yaml:4: the variable NO_SUCH_USER is not set"},
		{service: "user: node", target: Target{Foreign: true}, want: "error: compose.yaml:4: services.web.user: needs Wherry's nodes"},
		{service: "volumes: [db:/d]\n    scale: 2", rest: "volumes: {db: }", want: "compose.yaml:5: services.web.scale: must be 1"},
		{service: "volumes: [db:/d]\n    x-wherry: {canary: true}", rest: "volumes: {db: }", want: "needs two versions to run at once"},
		{service: "volumes: [db:/d]", rest: "volumes: {db: {driver_opts: {type: nfs}}}", want: ":5: volumes.db: has a driver"},
		{service: "volumes: [db:/d]", rest: "volumes: {db: {external: true}}", target: existing, want: "Claim named db"},
		{service: "volumes: [a_b:/a, a-b:/b]", rest: "volumes: {a_b: , a-b: }", want: "claim/a-b, as the volume a_b is"},
		{service: "tty: false\n  db: {image: 'postgres:17'}", want: "claimName: db-var-lib-postgresql"},
		{service: "volumes: [d:/d]", want: "is not an absolute path"},
		{service: "volumes: [./ngnix.conf:/etc/nginx.conf]", want: "ngnix.conf does not exist"},
		{service: "volumes: [./large:/srv]", want: "error: compose.yaml:4: services.web.volumes./srv: large is more than 1000 KiB"},
		{service: "volumes: [./leaky:/srv]", want: "escapes from parent"},
		{service: "volumes: [./site:/srv]", target: existing, want: "storage: 20Gi"},
		{service: "ports: [80:80]", target: Target{OtherIngress: "ingress/blog in blog"}, want: "would be taken from the ingress"},
		{service: "ports: [80:80]\n  other: {image: x, ports: ['127.0.0.1:80:81']}", want: "is published by other too"},
		{service: "ports: ['127.0.0.1::80']", want: "warning: compose.yaml:4: services.web.ports.80: is not published"},
		{service: "ports: ['127.0.0.1:81:80']", target: Target{Foreign: true}, want: "services.web.ports.81: is not published"},
		{service: "x-wherry: {hots: a.test}", want: "error: compose.yaml:4: services.web.x-wherry.hots: is unknown"},
		{service: "x-wherry: {host: 'https://a.test', port: 80}", want: "is not a host name"},
		{service: "x-wherry: {host: a.test}", want: "needs to know the container's port"},
		{service: "x-whery: {host: a.test}", want: `did you mean "x-wherry"`},
		{service: "environment: {VERSION: 1.10}", want: "warning: compose.yaml:4: services.web.environment.VERSION: is not text to YAML"},
		{service: "command: serve\u00a0--fast", want: "warning: compose.yaml:4: services.web.command: has a no-break space"},
		{service: "depends_on: [nothing]", want: `error: compose.yaml:2: service "web" depends on undefined service "nothing"`},
	} {
		enter(t, map[string]string{
			"compose.yaml": "services:\n  web:\n    image: x\n    " + c.service + "\n" + c.rest + "\n",
			"large/a":      strings.Repeat("a", 600<<10), "large/b": strings.Repeat("b", 600<<10), "site/index.html": "", "leaky/.keep": "",
		})
		if err := os.Symlink("../compose.yaml", "leaky/link"); err != nil {
			t.Fatal(err)
		}
		if got := convert(t, c.target, "compose.yaml"); !strings.Contains(got, c.want) {
			t.Errorf("%s: got\n%s\nwhich lacks %q", c.service, got, c.want)
		}
	}
}

func TestAFileGivesTheSameHoweverItIsSaved(t *testing.T) {
	const file = "services:\n  web:\n    image: x\n    command: |\n      echo é\n    environment: [A=$A]\n"
	const variables = "A=1\nB=2\n"
	enter(t, map[string]string{"compose.yaml": file, ".env": variables})
	want := convert(t, Target{}, "compose.yaml")
	crlf := func(text string) string { return strings.ReplaceAll(text, "\n", "\r\n") }
	wide := "\xff\xfe"
	for _, unit := range utf16.Encode([]rune(crlf(file))) {
		wide += string([]byte{byte(unit), byte(unit >> 8)})
	}
	for _, saved := range [][2]string{{crlf(file), crlf(variables)}, {"\ufeff" + file, "\ufeff" + variables}, {wide, variables}} {
		enter(t, map[string]string{"compose.yaml": saved[0], ".env": saved[1]})
		if diff := cmp.Diff(want, convert(t, Target{}, "compose.yaml")); diff != "" {
			t.Errorf("%q: %s", saved, diff)
		}
	}
}

func TestAFileOfVariablesIsNeverMisread(t *testing.T) {
	for content, want := range map[string]string{
		"A=caf\xe9\n": "not UTF-8", "A=1\rB=2\r": "carriage returns alone", "A=\"hunter2\n": "unterminated quoted value\n",
	} {
		for _, name := range []string{".env", "web.env"} {
			const project = "services: {web: {image: x, env_file: [{path: web.env, required: false}]}}"
			enter(t, map[string]string{"compose.yaml": project, name: content})
			if got := convert(t, Target{}, "compose.yaml"); !strings.Contains(got, want) {
				t.Errorf("%s with %q: got %s", name, content, got)
			}
		}
	}
}

// Whatever else a port says, one that is bound to loopback is published by nothing that other machines can reach.
func FuzzLoopbackStaysClosed(f *testing.F) {
	for _, seed := range []string{"8080:80", ":80", "80-82:80-82/udp", "8000-8010:80", "443:443"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, port string) {
		for _, host := range []string{"127.0.0.1", "127.0.0.2", "[::1]"} {
			enter(t, map[string]string{"compose.yaml": fmt.Sprintf("services: {web: {image: x, ports: [%q]}}", host+":"+port)})
			got := convert(t, Target{}, "compose.yaml")
			if strings.HasPrefix(got, "error: ") {
				continue
			}
			if strings.Contains(got, "type: LoadBalancer") || strings.Contains(got, "type: NodePort") || strings.Contains(got, "hostPort") {
				t.Errorf("%s:%s gives\n%s", host, port, got)
			}
		}
	})
}
