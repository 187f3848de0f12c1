//go:build linux

package network

import (
	"net/netip"
	"testing"

	"github.com/wherry-k8s/wherry/internal/base/formattest"
	"github.com/wherry-k8s/wherry/internal/objects/lookup"
)

// A new agent finds these in the kernel, and on the other nodes.
func TestReleasedFormats(t *testing.T) {
	addr := netip.MustParseAddr("10.244.1.2")
	formattest.Check(t, map[string]any{
		"podLink": podLinkName(addr), "gatewayLink": gatewayLink, "table": tableName,
		"vxlanLink": vxlanLink, "vxlanID": vxlanID, "vxlanPort": lookup.TunnelPort, "hardwareAddress": hardwareAddress(addr).String(),
	})
}
