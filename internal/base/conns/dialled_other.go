//go:build !linux

package conns

import "net/netip"

func originalDestination(tcp) netip.Addr { return netip.Addr{} }
