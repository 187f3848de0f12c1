//go:build linux

package network

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"slices"

	"github.com/google/nftables"
	mdnetlink "github.com/mdlayher/netlink"
	"golang.org/x/net/bpf"
	"golang.org/x/sys/unix"
)

// A firewallWatch hears of the changes that others make to nftables: reloading a firewall
// flushes Wherry's rules or brings back a saved copy of them, and Docker may start after Wherry.
type firewallWatch struct {
	conn *mdnetlink.Conn
	// writers has the address of the connection that writes each of Wherry's tables.
	writers map[string]uint32
}

func (w *firewallWatch) open() error {
	conn, err := mdnetlink.Dial(unix.NETLINK_NETFILTER, &mdnetlink.Config{Groups: 1 << (unix.NFNLGRP_NFTABLES - 1)})
	if err != nil {
		return fmt.Errorf("watch the firewall: %w", err)
	}
	w.close()
	w.conn = conn
	return nil
}

func (w *firewallWatch) close() {
	if w.conn != nil {
		_ = w.conn.Close() // the watch may have closed it
	}
}

// ignore has the kernel withhold the events that a table's new connection causes. Sorting them out here
// would not do: a large write would overflow the socket, which calls for another write.
func (w *firewallWatch) ignore(table string) nftables.SockOption {
	return func(own *mdnetlink.Conn) error { return w.setWriter(table, own) }
}

func (w *firewallWatch) setWriter(table string, own *mdnetlink.Conn) error {
	raw, err := own.SyscallConn()
	if err != nil {
		return err
	}
	var address unix.Sockaddr
	controlErr := raw.Control(func(fd uintptr) { address, err = unix.Getsockname(int(fd)) })
	if err := errors.Join(controlErr, err); err != nil {
		return err
	}
	const senderOffset = 12 // of nlmsg_pid, which the filter reads as big-endian
	w.writers[table] = binary.BigEndian.Uint32(native(address.(*unix.SockaddrNetlink).Pid))
	filter, err := bpf.Assemble([]bpf.Instruction{
		bpf.LoadAbsolute{Off: senderOffset, Size: 4},
		bpf.JumpIf{Cond: bpf.JumpEqual, Val: w.writers[tableName], SkipTrue: 2},
		bpf.JumpIf{Cond: bpf.JumpEqual, Val: w.writers[policyTableName], SkipTrue: 1},
		bpf.RetConstant{Val: math.MaxInt32},
		bpf.RetConstant{Val: 0},
	})
	if err != nil {
		return err
	}
	return w.conn.SetBPF(filter)
}

// watchFirewall repairs what others undo, until ctx ends or the watch fails.
func (n *Network) watchFirewall(ctx context.Context) error {
	conn := n.firewall.conn
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	n.repairForwarding()
	for {
		events, err := conn.Receive()
		missed := errors.Is(err, unix.ENOBUFS)
		if err != nil && !missed {
			return err
		}
		if missed || slices.ContainsFunc(events, changesForwarding) {
			n.repairForwarding()
		}
		if missed || slices.ContainsFunc(events, changesOurTable) {
			n.repairTable(conn)
		}
	}
}

// rewatchFirewall follows a watch that failed, and so may have missed anything.
func (n *Network) rewatchFirewall() (err error) {
	editErr := n.edit(func() { n.table.stale, n.policies.stale, err = true, true, n.firewall.open() })
	return errors.Join(err, editErr)
}

// changesOurTable reads the table's name, which is the first attribute of every kind of event.
func changesOurTable(event mdnetlink.Message) bool {
	name := string(attribute(event, unix.NFTA_TABLE_NAME))
	return name == tableName+"\x00" || name == policyTableName+"\x00"
}

// changesForwarding picks out a chain that may now drop by default, the loss of one of
// Wherry's rules in such a chain, and a rule that may have come after them.
func changesForwarding(event mdnetlink.Message) bool {
	isTagged := bytes.Equal(attribute(event, unix.NFTA_RULE_USERDATA), forwardTag())
	switch event.Header.Type & 0xff {
	case unix.NFT_MSG_NEWCHAIN:
		return !changesOurTable(event)
	case unix.NFT_MSG_DELRULE:
		return isTagged
	case unix.NFT_MSG_NEWRULE:
		return !isTagged && !changesOurTable(event)
	}
	return false
}

func (n *Network) repairForwarding() {
	if err := allowForwarding(); err != nil {
		n.cfg.Log.Warn("cannot let pod traffic through this machine's firewall", "error", err)
	}
}

// repairTable writes the tables whole. One reload is many events, so it first
// drops those that are waiting, and assumes the worst of them.
func (n *Network) repairTable(watch *mdnetlink.Conn) {
	discardWaiting(watch)
	n.repairForwarding()
	if err := n.edit(func() { n.table.stale, n.policies.stale = true, true }); err != nil {
		n.cfg.Log.Error("cannot restore the nftables rules", "error", err)
	}
}

func discardWaiting(conn *mdnetlink.Conn) {
	raw, err := conn.SyscallConn()
	if err != nil {
		return // the next Receive reports it
	}
	_ = raw.Control(func(fd uintptr) {
		for err == nil || errors.Is(err, unix.ENOBUFS) {
			_, _, err = unix.Recvfrom(int(fd), nil, unix.MSG_DONTWAIT)
		}
	})
}
