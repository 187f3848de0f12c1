//go:build linux

package network

import (
	"bytes"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"strings"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"
)

const policyTableName = tableName + "-policy"

// contents is all that the policy table holds, by name. With no chain there is no table.
type contents struct {
	chains map[string]policyChain
	sets   map[string]policySet
}

type policyChain struct {
	rules  []fragment
	unread bool // it is in the kernel, with any rules
	// These are set if the kernel calls the chain.
	kind     nftables.ChainType
	hook     *nftables.ChainHook
	priority *nftables.ChainPriority
}

// A policySet keeps its type for as long as it has its name.
type policySet struct {
	key                 nftables.SetDatatype
	verdicts, intervals bool
	elements            map[element]bool
}

type element struct {
	key   string
	end   bool   // it is the first address after an interval
	chain string // in a map
}

func policyTableRef() *nftables.Table {
	return &nftables.Table{Name: policyTableName, Family: nftables.TableFamilyIPv4}
}

func (c policyChain) declare(name string) *nftables.Chain {
	return &nftables.Chain{Table: policyTableRef(), Name: name, Type: c.kind, Hooknum: c.hook, Priority: c.priority}
}

func (s policySet) declare(name string) *nftables.Set {
	// The kernel wants an ID, and looks at it only where it does not find the name.
	set := &nftables.Set{Table: policyTableRef(), ID: 1, Name: name, KeyType: s.key, Interval: s.intervals, IsMap: s.verdicts}
	if s.verdicts {
		set.DataType = nftables.TypeVerdict
	}
	return set
}

// policyTable keeps the kernel's table of NetworkPolicies equal to wanted. It is apart from
// the Services' table, so that it need not exist, and a change to one does not have the kernel check the other.
type policyTable struct {
	wanted, written contents
	// stale means that the kernel's table is unknown and must be written whole.
	stale    bool
	conn     *nftables.Conn
	firewall *firewallWatch
	// unsent means that wanted may differ from written.
	unsent bool
}

func (t *policyTable) want(c contents) { t.wanted, t.unsent = c, true }

// commit sends one transaction, with only what has changed. If somebody has tampered with the table, it is
// read back first; failing that, as after an upgrade that changed a set's type, it is replaced.
func (t *policyTable) commit() error {
	var err error
	if t.stale || t.unsent && t.send(t.written) != nil {
		if err = t.rewrite(false); err != nil {
			err = t.rewrite(true)
		}
	}
	t.written, t.unsent, t.stale = t.wanted, false, err != nil
	if err != nil {
		return fmt.Errorf("write the NetworkPolicies' nftables rules: %w", firstError(err))
	}
	return nil
}

// rewrite keeps the hooks and elements that are right, unless told to replace them. A packet that is
// on its way during a replacement can find the new hook still empty, and then the old one empty already.
func (t *policyTable) rewrite(replace bool) (err error) {
	t.close()
	if t.conn, err = dialNftables(t.firewall.ignore(policyTableName)); err != nil {
		return err
	}
	var old contents
	if !replace {
		if old, err = t.read(); err != nil {
			return err
		}
	}
	t.conn.AddTable(policyTableRef())
	if len(old.chains) == 0 {
		t.conn.DelTable(policyTableRef())
	}
	return t.send(old)
}

// read returns the kernel's chains without their rules, and its sets without their types, so that send writes all of those.
func (t *policyTable) read() (contents, error) {
	c := contents{map[string]policyChain{}, map[string]policySet{}}
	chains, err := t.conn.ListChainsOfTableFamily(nftables.TableFamilyIPv4)
	for _, chain := range chains {
		if chain.Table.Name == policyTableName {
			c.chains[chain.Name] = policyChain{unread: true}
		}
	}
	if err != nil || len(c.chains) == 0 {
		return c, err
	}
	sets, err := t.conn.GetSets(policyTableRef())
	if err != nil {
		return c, err
	}
	for _, set := range sets {
		list, err := t.conn.GetSetElements(set)
		if err != nil {
			return c, err
		}
		elements := map[element]bool{}
		for _, e := range list {
			chain := strings.TrimSuffix(string(attributeIn(e.Val, unix.NFTA_VERDICT_CHAIN)), "\x00")
			elements[element{string(e.Key), e.IntervalEnd, chain}] = true
		}
		c.sets[set.Name] = policySet{elements: elements}
	}
	return c, nil
}

// send turns old into wanted. Whatever is referred to is made before, and removed after, what refers to it.
func (t *policyTable) send(old contents) (err error) {
	conn, next := t.conn, t.wanted
	switch had, has := len(old.chains) > 0, len(next.chains) > 0; {
	case had && !has:
		conn.DelTable(policyTableRef())
		return conn.Flush()
	case !had && has:
		conn.AddTable(policyTableRef())
	}
	for name, c := range old.chains {
		if !reflect.DeepEqual(c, next.chains[name]) {
			conn.FlushChain(c.declare(name))
		}
	}
	for name, c := range next.chains {
		if before, had := old.chains[name]; !had || before.unread {
			conn.AddChain(c.declare(name))
		}
	}
	for name, s := range next.sets {
		before := old.sets[name]
		if before.key != s.key {
			err = errors.Join(err, conn.AddSet(s.declare(name), nil))
		}
		for chunk := range slices.Chunk(before.without(s), elementsPerMessage) {
			err = errors.Join(err, conn.SetDeleteElements(s.declare(name), chunk))
		}
		for chunk := range slices.Chunk(s.without(before), elementsPerMessage) {
			err = errors.Join(err, conn.SetAddElements(s.declare(name), chunk))
		}
	}
	for name, c := range next.chains {
		if !reflect.DeepEqual(c, old.chains[name]) {
			for _, r := range c.rules {
				conn.AddRule(&nftables.Rule{Table: policyTableRef(), Chain: c.declare(name), Exprs: r})
			}
		}
	}
	for name, s := range old.sets {
		if _, kept := next.sets[name]; !kept {
			conn.DelSet(s.declare(name))
		}
	}
	for name, c := range old.chains {
		if _, kept := next.chains[name]; !kept {
			conn.DelChain(c.declare(name))
		}
	}
	if err != nil {
		return err // The queued messages go with the connection.
	}
	return conn.Flush()
}

// without returns the elements that other lacks, in the order that intervals need.
func (s policySet) without(other policySet) (list []nftables.SetElement) {
	for e := range s.elements {
		if other.elements[e] {
			continue
		}
		item := nftables.SetElement{Key: []byte(e.key), IntervalEnd: e.end}
		if e.chain != "" {
			item.VerdictData = &expr.Verdict{Kind: expr.VerdictGoto, Chain: e.chain}
		}
		list = append(list, item)
	}
	slices.SortFunc(list, func(a, b nftables.SetElement) int { return bytes.Compare(a.Key, b.Key) })
	return list
}

func (t *policyTable) close() {
	if t.conn != nil {
		_ = t.conn.CloseLasting()
	}
}
