//go:build linux

package network

import (
	"fmt"
	"os"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/google/nftables"
	"github.com/google/nftables/expr"

	"github.com/wherry-k8s/wherry/internal/objects/objectstest"
)

func TestLivingWithAFirewall(t *testing.T) {
	n := startNode(t)
	a, b := n.addPod("a"), n.addPod("b")
	n.put(objectstest.Service("web", "10.96.0.5"), objectstest.Slice("web", a.endpoint))

	// A firewall is loaded: it flushes every table, and drops what is forwarded.
	conn := &nftables.Conn{}
	conn.FlushRuleset()
	forward := conn.AddChain(&nftables.Chain{
		Table: conn.AddTable(&nftables.Table{Name: "filter", Family: nftables.TableFamilyIPv4}),
		Name:  "FORWARD", Type: nftables.ChainTypeFilter,
		Hooknum: nftables.ChainHookForward, Priority: nftables.ChainPriorityFilter, Policy: new(nftables.ChainPolicyDrop)})
	// The library cannot read this rule back.
	conn.AddRule(&nftables.Rule{Table: forward.Table, Chain: forward, Exprs: fragment{&expr.Ct{Key: expr.CtKeyPROTODST, Register: first}}})
	check(conn.Flush())
	defer func() { conn.DelTable(forward.Table); check(conn.Flush()) }()
	objectstest.Eventually(t, func() error {
		c, err := b.dial("tcp", "10.96.0.5:80", 100*time.Millisecond)
		if err != nil {
			return err
		}
		return c.Close()
	})

	// Then its chain is emptied, loses one rule, and gets one at its end, as when ufw is turned on.
	for _, undo := range []func(){
		func() { conn.FlushChain(forward) },
		func() { check(conn.DelRule(must(taggedRules(forward)).rules[0])) },
		func() {
			conn.AddRule(&nftables.Rule{Table: forward.Table, Chain: forward, Exprs: fragment{&expr.Counter{}}})
		},
	} {
		undo()
		check(conn.Flush())
		objectstest.Eventually(t, func() error {
			if own := must(taggedRules(forward)); len(own.rules) != 2 || own.followed {
				return fmt.Errorf("the firewall's chain does not end with Wherry's 2 rules: %+v", own)
			}
			return nil
		})
	}

	n.stop()
	n.start()
	n.stop()
	if rules := must(taggedRules(forward)).rules; len(rules) != 2 {
		t.Errorf("%d rules were added to the firewall, want 2", len(rules))
	}
	check(Reset(n.cfg.Owner))
	if rules := must(taggedRules(forward)).rules; len(rules) != 0 {
		t.Errorf("Reset left %d rules in the firewall", len(rules))
	}
	if got := string(must(os.ReadFile("/proc/sys/net/ipv4/conf/all/route_localnet"))); got != "0\n" {
		t.Errorf("route_localnet is %q on the machine's own links", got)
	}
}

func TestWhatOthersDoToTheTableIsUndone(t *testing.T) {
	n := startNode(t)
	a := n.addPod("a")
	n.put(objectstest.Service("web", "10.96.0.5"), objectstest.Slice("web", a.endpoint))
	want, conn := kernelState(), &nftables.Conn{}
	for name, tamper := range map[string]func(){
		"a saved ruleset is loaded": func() {
			conn.FlushRuleset()
			conn.AddTable(n.table.table)
			conn.AddChain(n.table.chain("service/default/gone/tcp/80"))
		},
		"the table is flushed": func() { conn.FlushTable(n.table.table) },
		"a map is flushed":     func() { conn.FlushSet(n.table.addresses) },
	} {
		tamper()
		check(conn.Flush())
		objectstest.Eventually(t, func() error {
			n.mu.Lock()
			defer n.mu.Unlock()
			if diff := cmp.Diff(want, kernelState()); diff != "" {
				return fmt.Errorf("after %s:\n%s", name, diff)
			}
			return nil
		})
		machine.expect(t, "tcp", "10.96.0.5:80", "a 10.244.0.1")
	}
}

func TestAPartThatFailsIsReportedAndStartedAgain(t *testing.T) {
	reports := make(chan error, 10)
	n := startNode(t, func(c *Config) { c.Report = func(err error) { reports <- err } })
	a := n.addPod("a")
	n.put(objectstest.Service("web", "10.96.0.5"), objectstest.Slice("web", a.endpoint))
	n.mu.Lock()
	n.firewall.close()
	n.mu.Unlock()
	expectError(t, "the watch on the firewall: ")(nil, <-reports)
	if err := <-reports; err != nil {
		t.Fatalf("the watch did not come back: %v", err)
	}
	a.expectDNS(t, "web.default.svc.cluster.local.")
	conn := &nftables.Conn{}
	conn.FlushRuleset()
	check(conn.Flush())
	objectstest.Eventually(t, func() error {
		c, err := a.dial("tcp", "10.96.0.5:80", 100*time.Millisecond)
		if err != nil {
			return err
		}
		return c.Close()
	})
}
