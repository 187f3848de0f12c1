//go:build linux

package process

import (
	"testing"

	"github.com/wherry-k8s/wherry/internal/base/filters"
	"github.com/wherry-k8s/wherry/internal/base/formattest"
	"github.com/wherry-k8s/wherry/internal/edge/table"
)

func TestReleasedFormats(t *testing.T) {
	formattest.Check(t, map[string]any{
		"request": new(request), "reply": new(reply), "socketPattern": socketPattern, "Mark": Mark,
		"roleHTTP": roleHTTP, "roleHTTPS": roleHTTPS, "roleDNSUDP": roleDNSUDP, "roleDNSTCP": roleDNSTCP,
		"otherPort": roleOf(table.Entrance{Port: 8443, TLS: true}),
		"Exact":     table.Exact, "Prefix": table.Prefix, "Pattern": table.Pattern, "AnyPath": table.AnyPath,
		"variables": []string{
			filters.Scheme, filters.Host, filters.HostName, filters.Path, filters.Query, filters.QueryMark, filters.URI,
			filters.EscapedURI, filters.Method, filters.Client,
		},
	})
}
