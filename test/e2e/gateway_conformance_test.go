//go:build linux && conformance

package e2e

import (
	"flag"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"sigs.k8s.io/yaml"

	"github.com/wherry-k8s/wherry/internal/base/imagefile"
	"github.com/wherry-k8s/wherry/test/gatewayapi"
)

var gatewayTests = flag.String("gateway", "", "run only the Gateway API's tests whose names match this")

// TestConformanceOfGatewayAPI runs the HTTP and gRPC profiles, with the features that the GatewayClass says it has.
func TestConformanceOfGatewayAPI(t *testing.T) {
	l := newLAN(t)
	c := startCluster(t, "--listen", ":6443", "--node-ip", l.address(1))
	c.kubectl("create", "-f", gatewayapi.Definitions(t))
	c.await("gatewayclass/wherry", ".status.supportedFeatures")

	// The echo server also stands in for CoreDNS, which these profiles only wait for. It ignores its arguments.
	var images []imagefile.Image
	for _, name := range []string{"gateway-api/echo-basic:v1.5.1", "gateway-api/echo-basic:v1.6.0-dev.3", "coredns/coredns:v1.12.2"} {
		images = append(images, imagefile.Image{Name: "registry.k8s.io/" + name, Config: v1.Config{Entrypoint: []string{"/echo-basic"}}})
	}
	c.loadImages(imagefile.Files{"/echo-basic": root + "/bin/echo-basic"}, images...)

	report := filepath.Join(t.TempDir(), "report.yaml")
	suite := exec.CommandContext(t.Context(), root+"/bin/gateway-conformance", "-test.v", "-test.run=TestConformance/"+*gatewayTests,
		"-gateway-class=wherry", "-conformance-profiles=GATEWAY-HTTP,GATEWAY-GRPC", "-cleanup-base-resources=false",
		"-report-output="+report, "-organization=wherry-k8s", "-project=wherry", "-version=devel",
		"-url=https://github.com/wherry-k8s/wherry", "-contact=https://github.com/wherry-k8s/wherry/issues")
	suite.Env, suite.Stdout, suite.Stderr = c.environment(), os.Stdout, os.Stderr
	if err := suite.Run(); err != nil {
		t.Fatal(err)
	}
	if *gatewayTests == "" {
		checkGatewayReport(t, readText(report))
	}
}

// checkGatewayReport guards against a suite that passes by running little.
func checkGatewayReport(t *testing.T, text string) {
	type outcome struct {
		Result     string
		Statistics struct{ Passed int }
	}
	var report struct {
		Profiles []struct {
			Name           string
			Core, Extended outcome
		}
	}
	if err := yaml.Unmarshal([]byte(text), &report); err != nil || len(report.Profiles) != 2 {
		t.Fatalf("the report has %d profiles: %v", len(report.Profiles), err)
	}
	for _, p := range report.Profiles {
		if p.Core.Result != "success" || p.Extended.Result != "success" || p.Name == "GATEWAY-HTTP" && p.Extended.Statistics.Passed < 44 {
			t.Errorf("%+v", p)
		}
	}
}
