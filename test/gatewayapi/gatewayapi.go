// Package gatewayapi finds the Gateway API's standard definitions, for tests.
package gatewayapi

import (
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
)

// Definitions returns their directory, in the module whose types Wherry is built with.
func Definitions(t testing.TB) string {
	t.Helper()
	dir, err := exec.Command("go", "list", "-m", "-f", "{{.Dir}}", "sigs.k8s.io/gateway-api").Output()
	if err != nil {
		t.Fatalf("go list: %v", err)
	}
	return filepath.Join(strings.TrimSpace(string(dir)), "config/crd/standard")
}
