// Package version says which Wherry this is, and which Kubernetes it speaks.
package version

import (
	"runtime"
	"runtime/debug"
	"strings"

	"k8s.io/apimachinery/pkg/version"
)

// The Kubernetes release of the k8s.io modules in go.mod.
const (
	kubernetesMinor   = "37"
	kubernetesRelease = "v1." + kubernetesMinor + ".2"
)

// suffix ends the version that a Wherry server reports.
const suffix = "+wherry"

// release is set by the linker in `make dist`.
var release string

// Wherry returns the release of this program, or "devel".
func Wherry() string {
	if release != "" {
		return release
	}
	if build, ok := debug.ReadBuildInfo(); ok && build.Main.Version != "" && build.Main.Version != "(devel)" {
		return build.Main.Version
	}
	return "devel"
}

// Kubernetes returns what the server reports at /version.
func Kubernetes() version.Info {
	return version.Info{
		Major: "1", Minor: kubernetesMinor, EmulationMajor: "1", EmulationMinor: kubernetesMinor,
		GitVersion: kubernetesRelease + suffix,
		GoVersion:  runtime.Version(), Compiler: runtime.Compiler, Platform: runtime.GOOS + "/" + runtime.GOARCH,
	}
}

// IsWherry reports whether the GitVersion of a server is that of a Wherry.
func IsWherry(gitVersion string) bool { return strings.HasSuffix(gitVersion, suffix) }
