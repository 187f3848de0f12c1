//go:build linux

package e2e

import (
	"os"
	"testing"
)

// Raise the budget in the commit that needs it, with the measurement.
func TestBinarySize(t *testing.T) {
	const budget = 68 << 20
	file, err := os.Stat(program(t, "wherry"))
	if err != nil {
		t.Fatal(err)
	}
	if file.Size() > budget {
		t.Errorf("stripped, the binary has %d bytes, and the budget is %d", file.Size(), budget)
	}
}
