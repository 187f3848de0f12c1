// Package gateway is the Gateway API's conformance suite, unedited, as a program that test/e2e runs against a cluster.
package gateway

import (
	"testing"

	"sigs.k8s.io/gateway-api/conformance"
)

func TestConformance(t *testing.T) { conformance.RunConformance(t) }
