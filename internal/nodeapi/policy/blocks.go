package policy

import (
	"cmp"
	"encoding/binary"
	"net/netip"
	"slices"

	networkingv1 "k8s.io/api/networking/v1"
)

// A span is the addresses from start, up to but without end.
type span struct{ start, end uint64 }

// blocksOf returns the IPv4 addresses that any of the peers' ipBlocks holds.
func blocksOf(peers []networkingv1.NetworkPolicyPeer) []Block {
	var spans []span
	for _, peer := range peers {
		if peer.IPBlock != nil {
			spans = append(spans, spansOf(peer.IPBlock)...)
		}
	}
	var blocks []Block
	for _, s := range merge(spans) {
		blocks = append(blocks, Block{addressAt(s.start), addressAt(s.end - 1)})
	}
	return blocks
}

// spansOf returns what a block's exceptions leave of it. One that cannot be read in full holds nothing.
func spansOf(block *networkingv1.IPBlock) (left []span) {
	rest, ok := parseSpan(block.CIDR)
	if !ok {
		return nil
	}
	holes := make([]span, len(block.Except))
	for i, except := range block.Except {
		if holes[i], ok = parseSpan(except); !ok {
			return nil
		}
	}
	for _, hole := range merge(holes) {
		left = append(left, span{rest.start, min(hole.start, rest.end)})
		rest.start = max(rest.start, hole.end)
	}
	return slices.DeleteFunc(append(left, rest), func(s span) bool { return s.start >= s.end })
}

// merge sorts spans, and joins those that overlap or touch.
func merge(spans []span) (merged []span) {
	slices.SortFunc(spans, func(a, b span) int { return cmp.Compare(a.start, b.start) })
	for _, s := range spans {
		if last := len(merged) - 1; last >= 0 && s.start <= merged[last].end {
			merged[last].end = max(merged[last].end, s.end)
		} else {
			merged = append(merged, s)
		}
	}
	return merged
}

func parseSpan(cidr string) (span, bool) {
	prefix, err := netip.ParsePrefix(cidr)
	if err != nil || !prefix.Addr().Is4() {
		return span{}, false
	}
	start := uint64(binary.BigEndian.Uint32(prefix.Masked().Addr().AsSlice()))
	return span{start, start + 1<<(32-prefix.Bits())}, true
}

func addressAt(number uint64) netip.Addr {
	return netip.AddrFrom4([4]byte(binary.BigEndian.AppendUint32(nil, uint32(number))))
}
