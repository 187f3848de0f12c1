package wherrytest_test

import (
	"flag"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
)

var update = flag.Bool("update", false, "rewrite the list of linked modules")

// Whatever is linked costs size and start-up time, so a change to it is made on purpose.
func TestLinkedModulesAreThoseListed(t *testing.T) {
	const file = "testdata/linked.txt"
	count := func(root string) map[string]int {
		packages := map[string]int{}
		for module := range strings.FieldsSeq(listDeps(t, "linux", "-f", "{{with .Module}}{{if not .Main}}{{.Path}}{{end}}{{end}}", root)) {
			packages[module]++
		}
		return packages
	}
	program, library := count("./cmd/wherry"), count("./wherrytest")
	modules := slices.AppendSeq(slices.Collect(maps.Keys(program)), maps.Keys(library))
	slices.Sort(modules)
	got := "# How many packages of each module cmd/wherry links, and how many wherrytest does.\n"
	for _, module := range slices.Compact(modules) {
		got += fmt.Sprintf("%3d %3d %s\n", program[module], library[module], module)
	}
	if *update {
		if err := os.WriteFile(file, []byte(got), 0o644); err != nil {
			t.Fatal(err)
		}
	}
	if diff := cmp.Diff(string(ok(os.ReadFile(file))), got); diff != "" {
		t.Errorf("if this is meant, run go test ./wherrytest -run Linked -update:\n%s", diff)
	}
}
