//go:build linux

package network

import (
	"encoding/binary"
	"net"
	"net/netip"
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"
)

// This file is a vocabulary for nftables rules. Each word returns a fragment,
// and a rule is its fragments in order.
type fragment = []expr.Any

// Consecutive 32-bit registers, in which the parts of a set's key are laid
// side by side. Every fragment may overwrite them.
const (
	first  = unix.NFT_REG_1
	second = unix.NFT_REG32_01
	third  = unix.NFT_REG32_02
)

// Offsets of the addresses in an IPv4 header.
const (
	source      = 12
	destination = 16
)

// masqueradeBit marks, on its conntrack entry, a connection that a Service
// sent off this node. A packet mark would leak to the VXLAN packet around it.
const masqueradeBit = 0x2000

func rule(fragments ...fragment) fragment { return slices.Concat(fragments...) }

func loadAddress(field, register uint32) fragment {
	return fragment{&expr.Payload{DestRegister: register, Base: expr.PayloadBaseNetworkHeader, Offset: field, Len: 4}}
}

func loadProtocol(register uint32) fragment {
	return fragment{&expr.Meta{Key: expr.MetaKeyL4PROTO, Register: register}}
}

func loadPort(register uint32) fragment {
	return fragment{&expr.Payload{DestRegister: register, Base: expr.PayloadBaseTransportHeader, Offset: 2, Len: 2}}
}

// loadZero computes it from the port, since nft cannot print a key that holds a constant.
func loadZero(register uint32) fragment {
	return rule(loadPort(register),
		fragment{&expr.Bitwise{SourceRegister: register, DestRegister: register, Len: 2, Mask: bigEndian(0), Xor: bigEndian(0)}})
}

func load(register uint32, data []byte) fragment {
	return fragment{&expr.Immediate{Register: register, Data: data}}
}

func equals(data []byte) fragment {
	return fragment{&expr.Cmp{Op: expr.CmpOpEq, Register: first, Data: data}}
}

// not inverts a fragment that ends in a comparison.
func not(f fragment) fragment {
	f = slices.Clone(f)
	last := *f[len(f)-1].(*expr.Cmp)
	last.Op = expr.CmpOpEq + expr.CmpOpNeq - last.Op
	f[len(f)-1] = &last
	return f
}

func bits(keep, flip []byte) fragment {
	return fragment{&expr.Bitwise{SourceRegister: first, DestRegister: first, Len: 4, Mask: keep, Xor: flip}}
}

func within(field uint32, p netip.Prefix) fragment {
	return rule(loadAddress(field, first), bits(net.CIDRMask(p.Bits(), 32), native(0)), equals(p.Masked().Addr().AsSlice()))
}

func protocolIs(protocol uint8) fragment { return rule(loadProtocol(first), equals([]byte{protocol})) }

func portIs(port uint16) fragment { return rule(loadPort(first), equals(bigEndian(port))) }

func portBetween(low, high uint16) fragment {
	if low == high {
		return portIs(low)
	}
	return rule(loadPort(first),
		fragment{&expr.Range{Op: expr.CmpOpEq, Register: first, FromData: bigEndian(low), ToData: bigEndian(high)}})
}

// ours matches a packet whose incoming or outgoing link is one of Wherry's.
func ours(link expr.MetaKey) fragment {
	return rule(fragment{&expr.Meta{Key: link, Register: first}}, equals([]byte(linkPrefix)))
}

// isHost matches a packet whose source or destination is this machine.
func isHost(field uint32) fragment {
	fib := &expr.Fib{Register: first, ResultADDRTYPE: true, FlagSADDR: field == source, FlagDADDR: field == destination}
	return rule(fragment{fib}, equals(native(unix.RTN_LOCAL)))
}

// spoofed matches a packet whose source is not routed through its link.
func spoofed() fragment {
	return rule(fragment{&expr.Fib{Register: first, ResultOIF: true, FlagSADDR: true, FlagIIF: true}}, equals(native(0)))
}

// tracked matches a connection that has any of the bits set in a conntrack field.
func tracked(key expr.CtKey, mask uint32) fragment {
	return not(rule(fragment{&expr.Ct{Key: key, Register: first}}, bits(native(mask), native(0)), equals(native(0))))
}

// isReply matches a packet from the end that did not begin its connection.
func isReply() fragment {
	return rule(fragment{&expr.Ct{Key: expr.CtKeyDIRECTION, Register: first}}, equals([]byte{1}))
}

// dialled matches a connection that was made to an address, wherever it was then sent.
// Without the protocol, nft would print the port in a form that it cannot load again.
func dialled(protocol uint8, to netip.AddrPort) fragment {
	return rule(protocolIs(protocol), fragment{&expr.Ct{Key: expr.CtKeyDST, Register: first}}, equals(to.Addr().AsSlice()),
		fragment{&expr.Ct{Key: expr.CtKeyPROTODST, Register: first}}, equals(bigEndian(to.Port())))
}

func oneIn(n int) fragment {
	if n == 1 {
		return nil
	}
	return rule(fragment{&expr.Numgen{Register: first, Modulus: uint32(n), Type: unix.NFT_NG_RANDOM}}, equals(native(0)))
}

// chance matches so many packets in every so many.
func chance(n, outOf uint32) fragment {
	if n == outOf {
		return nil
	}
	return fragment{
		&expr.Numgen{Register: first, Modulus: outOf, Type: unix.NFT_NG_RANDOM},
		// The kernel compares bytes, so the most significant must come first.
		&expr.Byteorder{SourceRegister: first, DestRegister: first, Op: expr.ByteorderHton, Len: 4, Size: 4},
		&expr.Cmp{Op: expr.CmpOpLt, Register: first, Data: binary.BigEndian.AppendUint32(nil, n)},
	}
}

func in(set *nftables.Set) fragment {
	return fragment{&expr.Lookup{SourceRegister: first, SetName: set.Name, SetID: set.ID, IsDestRegSet: set.IsMap}}
}

func markForMasquerade() fragment {
	return rule(
		fragment{&expr.Ct{Key: expr.CtKeyMARK, Register: first}},
		bits(native(^uint32(masqueradeBit)), native(masqueradeBit)),
		fragment{&expr.Ct{Key: expr.CtKeyMARK, Register: first, SourceRegister: true}},
	)
}

// sendTo keeps the port if that is 0.
func sendTo(to netip.AddrPort) fragment {
	if to.Port() == 0 {
		return rule(load(first, to.Addr().AsSlice()),
			fragment{&expr.NAT{Type: expr.NATTypeDestNAT, Family: unix.NFPROTO_IPV4, RegAddrMin: first}})
	}
	return rule(load(unix.NFT_REG_1, to.Addr().AsSlice()), load(unix.NFT_REG_2, bigEndian(to.Port())),
		fragment{&expr.NAT{Type: expr.NATTypeDestNAT, Family: unix.NFPROTO_IPV4, RegAddrMin: unix.NFT_REG_1, RegProtoMin: unix.NFT_REG_2}})
}

// Source ports are drawn at random, so that two connections opened at the same
// moment do not race for one.
func sendAs(from netip.Addr) fragment {
	return rule(load(first, from.AsSlice()),
		fragment{&expr.NAT{Type: expr.NATTypeSourceNAT, Family: unix.NFPROTO_IPV4, RegAddrMin: first, FullyRandom: true}})
}

func masquerade() fragment { return fragment{&expr.Masq{FullyRandom: true}} }

// refuse answers TCP with a reset, because the kernel rations ICMP errors and
// a client that gets none waits for its timeout.
func refuse(protocol uint8) fragment {
	if protocol == unix.IPPROTO_TCP {
		return rule(protocolIs(protocol), fragment{&expr.Reject{Type: unix.NFT_REJECT_TCP_RST}})
	}
	const portUnreachable = 3
	return fragment{&expr.Reject{Type: unix.NFT_REJECT_ICMP_UNREACH, Code: portUnreachable}}
}

func accept() fragment { return fragment{&expr.Verdict{Kind: expr.VerdictAccept}} }
func drop() fragment   { return fragment{&expr.Verdict{Kind: expr.VerdictDrop}} }

func goTo(chain string) fragment {
	return fragment{&expr.Verdict{Kind: expr.VerdictGoto, Chain: chain}}
}

func jump(chain string) fragment {
	return fragment{&expr.Verdict{Kind: expr.VerdictJump, Chain: chain}}
}

func native(v uint32) []byte    { return binary.NativeEndian.AppendUint32(nil, v) }
func bigEndian(v uint16) []byte { return binary.BigEndian.AppendUint16(nil, v) }
