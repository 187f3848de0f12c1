//go:build linux

package network

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"reflect"
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	mdnetlink "github.com/mdlayher/netlink"
)

const (
	// batchLimit caps a transaction and its acknowledgements. The kernel
	// allocates only what is used.
	batchLimit = 1 << 29
	// elementsPerMessage keeps a list of set elements within the 64 KiB of a
	// netlink attribute, with the longest chain names.
	elementsPerMessage = 200
)

// table keeps the kernel's nftables table equal to a set of rulesets. Edits
// are queued, and commit sends them as one transaction that touches only the
// chains that changed.
type table struct {
	layout
	// conn stays open, because closing one waits for an RCU grace period.
	conn *nftables.Conn
	// firewall is told of each conn, so that it reports only what others do.
	firewall *firewallWatch

	rulesets map[string]ruleset
	claims   map[frontend][]string // the keys of the rulesets that want each frontend, winner first
	members  map[*nftables.Set]map[string]bool

	// The edits since the last commit, as what the kernel still has.
	oldChains    map[string]*chain   // nil for a chain that it lacks
	oldFrontends map[frontend]string // empty for a frontend that it lacks
	newChains    map[string]chain
	// stale means that the kernel's table is unknown and must be written whole.
	stale bool
	// movedUDP holds frontends whose flows may lead to a former endpoint.
	movedUDP map[frontend]bool
}

func newTable(cfg *Config, firewall *firewallWatch) *table {
	t := &table{
		layout:       newLayout(cfg),
		firewall:     firewall,
		rulesets:     map[string]ruleset{},
		claims:       map[frontend][]string{},
		oldChains:    map[string]*chain{},
		oldFrontends: map[frontend]string{},
		newChains:    map[string]chain{},
		movedUDP:     map[frontend]bool{},
		stale:        true,
	}
	t.members = map[*nftables.Set]map[string]bool{t.hairpins: {}, t.peers: {}, t.servers: {}, t.reserved: {}}
	return t
}

func dialNftables(options ...nftables.SockOption) (*nftables.Conn, error) {
	return nftables.New(nftables.AsLasting(), nftables.WithSockOptions(append(options, func(c *mdnetlink.Conn) error {
		return errors.Join(c.SetReadBuffer(batchLimit), c.SetWriteBuffer(batchLimit))
	})...))
}

// set replaces the ruleset under key. An empty one removes it.
func (t *table) set(key string, next ruleset) {
	prev := t.rulesets[key]
	if reflect.DeepEqual(prev, next) {
		return
	}
	frontends := slices.Concat(slices.Collect(maps.Keys(prev.frontends)), slices.Collect(maps.Keys(next.frontends)))
	for _, f := range frontends {
		if _, noted := t.oldFrontends[f]; !noted {
			t.oldFrontends[f] = t.target(f)
		}
		if f.isUDP() {
			t.movedUDP[f] = true
		}
	}
	for _, c := range prev.chains {
		if _, noted := t.oldChains[c.name]; !noted {
			t.oldChains[c.name] = &c
		}
		delete(t.newChains, c.name)
	}
	for _, c := range next.chains {
		if _, noted := t.oldChains[c.name]; !noted {
			t.oldChains[c.name] = nil
		}
		t.newChains[c.name] = c
	}

	t.rulesets[key] = next
	if len(next.chains) == 0 {
		delete(t.rulesets, key)
	}
	for _, f := range frontends {
		keys := slices.DeleteFunc(t.claims[f], func(k string) bool { return k == key })
		if _, wanted := next.frontends[f]; wanted {
			keys = append(keys, key)
		}
		slices.SortFunc(keys, func(a, b string) int {
			return cmp.Or(t.rulesets[a].created.Compare(t.rulesets[b].created), cmp.Compare(a, b))
		})
		t.claims[f] = keys
		if len(keys) == 0 {
			delete(t.claims, f)
		}
	}
}

// target returns the chain that serves f, or "".
func (t *table) target(f frontend) string {
	if keys := t.claims[f]; len(keys) > 0 {
		return t.rulesets[keys[0]].frontends[f]
	}
	return ""
}

// setMembers makes keys the whole of a plain set.
func (t *table) setMembers(set *nftables.Set, keys map[string]bool) {
	for key := range keys {
		t.setMember(set, key, true)
	}
	for key := range t.members[set] {
		t.setMember(set, key, keys[key])
	}
}

// setMember adds a key to a plain set, or removes it.
func (t *table) setMember(set *nftables.Set, key string, member bool) {
	if t.members[set][key] == member {
		return
	}
	edit := (*nftables.Conn).SetAddElements
	t.members[set][key] = true
	if !member {
		delete(t.members[set], key)
		edit = (*nftables.Conn).SetDeleteElements
	}
	t.stale = t.stale || edit(t.conn, set, []nftables.SetElement{{Key: []byte(key)}}) != nil
}

// commit makes the kernel match. If somebody has tampered with the table, it
// is written whole; failing that, as after an upgrade that changed a set's
// type, it is replaced.
func (t *table) commit() error {
	var err error
	if t.stale || t.sendEdits() != nil {
		if err = t.rewrite(false); err != nil {
			err = t.rewrite(true)
		}
	}
	// New maps, because cleared ones would keep the size of the largest batch.
	t.oldChains, t.oldFrontends, t.newChains = map[string]*chain{}, map[frontend]string{}, map[string]chain{}
	t.stale = err != nil
	if t.stale {
		return fmt.Errorf("write nftables rules: %w", firstError(err))
	}
	return t.forgetMovedFlows()
}

func (t *table) sendEdits() error {
	var write []chain
	var remove []string
	for name, old := range t.oldChains {
		next, wanted := t.newChains[name]
		if old != nil && reflect.DeepEqual(*old, next) {
			continue
		}
		if old != nil {
			t.conn.FlushChain(t.chain(name))
		}
		if wanted {
			write = append(write, next)
		} else if old != nil {
			remove = append(remove, name)
		}
	}
	var added []frontend
	for f, old := range t.oldFrontends {
		next := t.target(f)
		if old != "" && old != next {
			set, key := t.element(f)
			if err := t.conn.SetDeleteElements(set, []nftables.SetElement{{Key: key}}); err != nil {
				return err
			}
		}
		if next != "" && old != next {
			added = append(added, f)
		}
	}
	return t.send(write, added, remove)
}

// rewrite sends the whole table in one transaction, so traffic never sees it
// half made. Unless it is replaced, clients keep their session affinity.
func (t *table) rewrite(replace bool) error {
	t.close()
	var err error
	if t.conn, err = dialNftables(t.firewall.ignore(tableName)); err != nil {
		return err
	}
	leftover := map[string]bool{}
	t.conn.AddTable(t.table)
	if replace {
		t.conn.DelTable(t.table)
		t.conn.AddTable(t.table)
	} else {
		chains, err := t.conn.ListChainsOfTableFamily(t.table.Family)
		if err != nil {
			return err
		}
		for _, c := range chains {
			if c.Table.Name == tableName {
				leftover[c.Name] = true
			}
		}
		t.conn.FlushTable(t.table)
	}
	for _, set := range []*nftables.Set{t.addresses, t.ports, t.hairpins, t.peers, t.servers, t.reserved, t.affinity} {
		if err := t.conn.AddSet(set, nil); err != nil {
			return err
		}
		if !set.Dynamic {
			t.conn.FlushSet(set)
		}
		var elements []nftables.SetElement
		for key := range t.members[set] {
			elements = append(elements, nftables.SetElement{Key: []byte(key)})
		}
		if err := t.addElements(set, elements); err != nil {
			return err
		}
	}
	for _, h := range t.hooks() {
		t.addRules(t.conn.AddChain(h.Chain), h.rules)
		delete(leftover, h.Name)
	}
	var chains []chain
	for _, r := range t.rulesets {
		for _, c := range r.chains {
			chains = append(chains, c)
			delete(leftover, c.name)
		}
	}
	for f := range t.claims {
		if f.isUDP() {
			t.movedUDP[f] = true
		}
	}
	return t.send(chains, slices.Collect(maps.Keys(t.claims)), slices.Collect(maps.Keys(leftover)))
}

// send ends a transaction. It fills the chains to write, which must be empty
// or absent, points the frontends at theirs, and removes chains.
func (t *table) send(write []chain, frontends []frontend, remove []string) error {
	for _, c := range write {
		t.conn.AddChain(t.chain(c.name))
	}
	for _, c := range write {
		t.addRules(t.chain(c.name), t.rules(c))
	}
	elements := map[*nftables.Set][]nftables.SetElement{}
	for _, f := range frontends {
		set, key := t.element(f)
		verdict := &expr.Verdict{Kind: expr.VerdictGoto, Chain: t.target(f)}
		elements[set] = append(elements[set], nftables.SetElement{Key: key, VerdictData: verdict})
	}
	for set, list := range elements {
		if err := t.addElements(set, list); err != nil {
			return err
		}
	}
	for _, name := range remove {
		t.conn.DelChain(t.chain(name))
	}
	return t.conn.Flush()
}

func (t *table) addElements(set *nftables.Set, elements []nftables.SetElement) error {
	for chunk := range slices.Chunk(elements, elementsPerMessage) {
		if err := t.conn.SetAddElements(set, chunk); err != nil {
			return err
		}
	}
	return nil
}

func (t *table) addRules(c *nftables.Chain, rules []fragment) {
	for _, r := range rules {
		t.conn.AddRule(&nftables.Rule{Table: t.table, Chain: c, Exprs: r})
	}
}

func (t *table) chain(name string) *nftables.Chain {
	return &nftables.Chain{Table: t.table, Name: name}
}

func (t *table) close() {
	if t.conn != nil {
		_ = t.conn.CloseLasting()
	}
}

// firstError digs the first cause out of the one error for each message that
// a refused transaction yields.
func firstError(err error) error {
	var joined interface{ Unwrap() []error }
	for errors.As(err, &joined) {
		err = joined.Unwrap()[0]
	}
	return err
}
