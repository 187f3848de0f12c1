//go:build linux

package oci

import (
	"bytes"
	"cmp"
	_ "embed"
	"fmt"
	"os"
	"os/exec"
	"strings"
)

// generatedProfile is what Docker's library would load. The library itself executes a
// template, and with that the linker keeps every method of every type: 12 MiB.
//
//go:embed apparmor.profile
var generatedProfile string

func profileIsLoaded() (bool, error) {
	loaded, err := os.ReadFile("/sys/kernel/security/apparmor/profiles")
	return bytes.Contains(append([]byte("\n"), loaded...), []byte("\n"+defaultProfileName+" ")), err
}

// installProfile completes the default profile for this machine, and loads it.
func installProfile() error {
	include := func(name, otherwise string) string {
		if _, err := os.Stat("/etc/apparmor.d/" + name); err != nil {
			return otherwise
		}
		return "#include <" + name + ">"
	}
	current, _ := os.ReadFile("/proc/self/attr/current") // A process with no profile may have none to read.
	own, _, _ := strings.Cut(string(current), " ")
	opening, rules, _ := strings.Cut(generatedProfile, "{\n")
	parser := exec.Command("apparmor_parser", "-Kr")
	parser.Stdin = strings.NewReader(fmt.Sprintf("%s\n%s{\n%s\nsignal (receive) peer=%s,\n%s",
		include("tunables/global", "@{PROC}=/proc/"), opening, include("abstractions/base", ""), cmp.Or(own, "unconfined"), rules))
	if output, err := parser.CombinedOutput(); err != nil {
		return fmt.Errorf("apparmor_parser: %w: %s", err, output)
	}
	return nil
}
