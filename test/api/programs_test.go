package api_test

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/rogpeppe/go-internal/testscript"

	"github.com/wherry-k8s/wherry/wherrytest"
)

// TestRealPrograms runs the scripts in testdata, with the kubectl and Helm of `make tools`.
func TestRealPrograms(t *testing.T) {
	tools, chart := ok(filepath.Abs("../../bin")), ok(filepath.Abs("testdata/chart"))
	testscript.Run(t, testscript.Params{Dir: "testdata", Setup: func(env *testscript.Env) error {
		env.Setenv("PATH", tools+string(os.PathListSeparator)+env.Getenv("PATH"))
		env.Setenv("HOME", env.WorkDir)
		env.Setenv("CHART", chart)
		env.Setenv("KUBECONFIG", wherrytest.New(t).Kubeconfig())
		_, err := os.Stat(filepath.Join(tools, "kubectl"))
		return err
	}})
}
