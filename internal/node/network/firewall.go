//go:build linux

package network

import (
	"bytes"
	"encoding/binary"
	"fmt"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"github.com/google/nftables/userdata"
	mdnetlink "github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

// forwardTag marks the rules that Wherry adds to other people's chains.
func forwardTag() []byte {
	return userdata.AppendString(nil, userdata.TypeComment, "wherry: pod traffic")
}

// forwardChains calls visit with each of the machine's own forward chains and
// the rules that Wherry has in it, and then commits what visit queued.
func forwardChains(conn *nftables.Conn, visit func(*nftables.Chain, tagged) error) error {
	chains, err := conn.ListChains()
	if err != nil {
		return err
	}
	for _, c := range chains {
		carriesIPv4 := c.Table.Family == nftables.TableFamilyIPv4 || c.Table.Family == nftables.TableFamilyINet
		ownTable := c.Table.Name == tableName || c.Table.Name == policyTableName
		if !carriesIPv4 || ownTable || c.Hooknum == nil || *c.Hooknum != *nftables.ChainHookForward {
			continue
		}
		own, err := taggedRules(c)
		if err != nil {
			return fmt.Errorf("read chain %s of table %s: %w", c.Name, c.Table.Name, err)
		}
		if err := visit(c, own); err != nil {
			return err
		}
	}
	return conn.Flush()
}

// dumpRules reads no expression, because the nftables library fails on some that firewalls use.
func dumpRules(c *nftables.Chain) ([]mdnetlink.Message, error) {
	conn, err := mdnetlink.Dial(unix.NETLINK_NETFILTER, nil)
	if err != nil {
		return nil, err
	}
	defer func() { _ = conn.Close() }()
	filter := mdnetlink.NewAttributeEncoder()
	filter.String(unix.NFTA_RULE_TABLE, c.Table.Name)
	filter.String(unix.NFTA_RULE_CHAIN, c.Name)
	data, err := filter.Encode()
	if err != nil {
		return nil, err
	}
	return conn.Execute(mdnetlink.Message{
		Header: mdnetlink.Header{Type: unix.NFNL_SUBSYS_NFTABLES<<8 | unix.NFT_MSG_GETRULE, Flags: mdnetlink.Request | mdnetlink.Dump},
		Data:   append([]byte{byte(c.Table.Family), 0, 0, 0}, data...),
	})
}

// tagged is Wherry's rules in a chain.
type tagged struct {
	rules    []*nftables.Rule
	followed bool // another's rule comes after one of them
}

func taggedRules(c *nftables.Chain) (found tagged, err error) {
	replies, err := dumpRules(c)
	for _, m := range replies {
		handle := attribute(m, unix.NFTA_RULE_HANDLE)
		if len(handle) == 8 && bytes.Equal(attribute(m, unix.NFTA_RULE_USERDATA), forwardTag()) {
			found.rules = append(found.rules, &nftables.Rule{Table: c.Table, Chain: c, Handle: binary.BigEndian.Uint64(handle)})
		} else if len(found.rules) > 0 {
			found.followed = true
		}
	}
	return found, err
}

// attribute returns an attribute of an nftables message, or nil.
func attribute(m mdnetlink.Message, kind uint16) []byte {
	const header = 4 // struct nfgenmsg
	return attributeIn(m.Data[min(header, len(m.Data)):], kind)
}

func attributeIn(data []byte, kind uint16) []byte {
	attrs, _ := mdnetlink.UnmarshalAttributes(data)
	for _, a := range attrs {
		if a.Type == kind {
			return a.Data
		}
	}
	return nil
}

// allowForwarding lets pod traffic through every forward chain that drops by
// default, as Docker's does. The rules match on link names alone, because the
// iptables program disowns a table that holds anything it could not have
// written. Wherry's own forward chain is the strict one. The rules stay last,
// so that whatever the firewall denies is denied.
func allowForwarding() error {
	conn := &nftables.Conn{}
	return forwardChains(conn, func(c *nftables.Chain, own tagged) error {
		links := []expr.MetaKey{expr.MetaKeyIIFNAME, expr.MetaKeyOIFNAME}
		if len(own.rules) == len(links) && !own.followed || c.Policy == nil || *c.Policy != nftables.ChainPolicyDrop {
			return nil
		}
		if err := deleteRules(conn, own.rules); err != nil {
			return err
		}
		for _, link := range links {
			conn.AddRule(&nftables.Rule{Table: c.Table, Chain: c, UserData: forwardTag(),
				Exprs: rule(ours(link), fragment{&expr.Counter{}}, accept())})
		}
		return nil
	})
}

// removeRules deletes Wherry's tables, and its rules in other tables.
func removeRules() error {
	conn := &nftables.Conn{}
	table := &nftables.Table{Name: tableName, Family: nftables.TableFamilyIPv4}
	conn.DelTable(conn.AddTable(table)) // deleting alone fails if it is not there
	conn.DelTable(conn.AddTable(policyTableRef()))
	return forwardChains(conn, func(_ *nftables.Chain, own tagged) error { return deleteRules(conn, own.rules) })
}

func deleteRules(conn *nftables.Conn, rules []*nftables.Rule) error {
	for _, r := range rules {
		if err := conn.DelRule(r); err != nil {
			return err
		}
	}
	return nil
}
