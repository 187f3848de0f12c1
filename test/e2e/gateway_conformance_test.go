//go:build linux && conformance

package e2e

import (
	"flag"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"testing"

	v1 "github.com/google/go-containerregistry/pkg/v1"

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
	text, err := os.ReadFile(report)
	c.must("", err)
	// Each profile has a result for its core tests, and one for the extended.
	if results := regexp.MustCompile(`result: success`).FindAll(text, -1); *gatewayTests == "" && len(results) != 4 {
		t.Errorf("%d of 4 results are a success", len(results))
	}
}
