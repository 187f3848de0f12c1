//go:build linux

package network

import "slices"

// OpenPorts returns the TCP ports on which the machine's own programs can be reached from another.
func (n *Network) OpenPorts() (ports []uint16) {
	listeners, err := listSockets("", listening)
	if err != nil {
		n.cfg.Log.Debug("cannot list the machine's ports", "error", err)
	}
	for _, l := range listeners {
		address := l.local.Addr()
		if !address.IsLoopback() && !n.cfg.ClusterRange.Contains(address) && !n.cfg.ServiceRange.Contains(address) {
			ports = append(ports, l.local.Port())
		}
	}
	slices.Sort(ports)
	return slices.Compact(ports)
}
