package https

import (
	"crypto/x509"
	"maps"
	"slices"
	"time"

	"github.com/wherry-k8s/wherry/internal/controller"
	"github.com/wherry-k8s/wherry/internal/names"
	"github.com/wherry-k8s/wherry/internal/objects"
)

const (
	// maxTasks bounds the tasks of each kind that run at once.
	maxTasks = 8
	// maxHosts is the most that Let's Encrypt puts in one certificate, and that one transaction can write records for.
	maxHosts = 100
	// minAge keeps a wrong clock, or an authority that always says "now", from renewing without pause.
	minAge = time.Hour
	// patience is how many failures of a host that has a certificate hold up a new one in the same Secret. They take five minutes.
	patience = 3
	// localRetry follows a task that failed with no authority to blame, as when the disk is full.
	localRetry = 10 * time.Second
)

// A planner makes one plan.
type planner struct {
	controller.State
	cfg     *Config
	holders holders
	records map[string]record

	actions []controller.Action
	running map[taskKind]int
	kept    map[string]bool // the tasks whose outcomes are still of use
	busy    map[string]bool // the hosts of orders that have not been put away
	events  map[string]objects.CertificateEvents
}

// A taskKind is the prefix of the names of its tasks.
type taskKind string

const (
	ordering    taskKind = "order "
	signing     taskKind = "sign "
	asking      taskKind = "ask "
	registering taskKind = "register"
)

func plan(cfg *Config, state controller.State) []controller.Action {
	wants, records := wantsIn(state), recordsIn(state)
	if len(wants)+len(records)+len(state.Tasks) == 0 {
		return nil
	}
	p := &planner{
		State: state, cfg: cfg, holders: holdersIn(state), records: records,
		running: map[taskKind]int{}, kept: map[string]bool{}, busy: map[string]bool{}, events: map[string]objects.CertificateEvents{},
	}
	tasks := slices.Sorted(maps.Keys(state.Tasks))
	for _, name := range tasks {
		p.follow(name, wants)
	}
	for _, w := range wants {
		p.report(w, p.provide(w))
	}
	p.tidyRecords()
	for _, name := range tasks {
		if !p.kept[name] && !state.Tasks[name].Running() {
			p.add(controller.Forget(name))
		}
	}
	return p.actions
}

func (p *planner) add(actions ...controller.Action) { p.actions = append(p.actions, actions...) }

// reached reports whether a time has come. If not, the plan is made again then.
func (p *planner) reached(t time.Time) bool {
	if p.Now.Before(t) {
		p.add(controller.WakeAt(t))
	}
	return !p.Now.Before(t)
}

// provide starts what a Secret needs, and returns the problem of each host that has one.
func (p *planner) provide(w *want) map[string]string {
	if w.foreign() {
		return p.judgeForeign(w)
	}
	hosts, problems := p.eligible(w)
	if len(hosts) == 0 {
		return problems
	}
	issuer := p.cfg.Directory
	if isLocal(hosts[0]) {
		issuer = localIssuer
	}
	r := request{secret: w.key, issuer: issuer}
	r.covered = slices.DeleteFunc(slices.Clone(hosts), func(host string) bool { return !w.covers(host) })
	if w.leaf != nil {
		r.due, r.urgent = p.due(w, issuer), p.reached(lifeSpent(w.leaf, 8, 9))
	}
	for _, host := range hosts {
		if !r.due && w.covers(host) {
			continue
		}
		switch refusal := p.refusalOf(w, host); {
		case issuer != localIssuer && p.cfg.Email == "":
			problems[host] = noEmail
		case refusal != "":
			problems[host] = refusal
		default:
			problems[host] = p.records[host].problem
		}
	}
	switch {
	case p.kept[string(ordering)+w.key.String()], p.kept[string(signing)+w.key.String()]: // It is under way.
	case issuer == localIssuer:
		p.sign(r, hosts)
	case p.cfg.Email != "" && w.addressed:
		p.order(r, hosts)
	}
	return problems
}

// eligible returns the hosts that one certificate can be had for, and why the others cannot be in it.
func (p *planner) eligible(w *want) (hosts []string, problems map[string]string) {
	problems = map[string]string{}
	public := slices.ContainsFunc(w.hosts, func(host string) bool { return !isLocal(host) })
	for _, host := range w.hosts {
		switch {
		case isWildcard(host):
			problems[host] = wildcard
		case p.holders.denies(w.key.Namespace, host):
			problems[host] = heldElsewhere
		case public && isLocal(host):
			problems[host] = mixed
		case len(hosts) == maxHosts:
			problems[host] = tooMany
		default:
			hosts = append(hosts, host)
		}
	}
	return hosts, problems
}

// due reports whether a certificate of Wherry's own should be replaced.
func (p *planner) due(w *want, issuer string) bool {
	canAsk := issuer != localIssuer && p.cfg.Email != ""
	if w.secret.Annotations[names.CertificateIssuer] != issuer && (canAsk || issuer == localIssuer) {
		return true
	}
	renewAt := lifeSpent(w.leaf, 2, 3)
	if canAsk {
		advised, known := p.advice(w)
		if !known {
			w.undecided = true
			return false
		}
		if !advised.IsZero() && advised.Before(w.leaf.NotAfter) {
			renewAt = advised
		}
	}
	issued, _ := time.Parse(time.RFC3339, w.secret.Annotations[names.CertificateIssued])
	return p.reached(renewAt) && p.reached(issued.Add(min(minAge, w.leaf.NotAfter.Sub(w.leaf.NotBefore)/3)))
}

// advice returns when the authority would have a certificate renewed, or zero if it does not say.
func (p *planner) advice(w *want) (renewAt time.Time, known bool) {
	name := string(asking) + w.key.String()
	task := p.Tasks[name]
	p.kept[name] = true
	if task.Running() {
		return time.Time{}, false
	}
	asked, _ := task.Work.(question)
	answer, _ := task.Outcome.(advice)
	if asked.leaf.Equal(w.leaf) && !p.reached(task.Ended.Add(max(answer.lasts, time.Minute))) {
		return answer.renewAt, true
	}
	if p.running[asking] < maxTasks {
		p.running[asking]++
		p.add(controller.Start{Name: name, Work: question{p.cfg, w.leaf}})
	}
	return time.Time{}, false
}

// lifeSpent returns when a certificate will have had so many parts of its life.
func lifeSpent(leaf *x509.Certificate, parts, of time.Duration) time.Time {
	return leaf.NotBefore.Add(leaf.NotAfter.Sub(leaf.NotBefore) / of * parts)
}

func (p *planner) sign(r request, hosts []string) {
	r.hosts = hosts
	if r.worthwhile(hosts) && p.running[signing] < maxTasks {
		name := string(signing) + r.secret.String()
		p.running[signing]++
		p.kept[name] = true
		p.add(controller.Start{Name: name, Work: signature{r, p.cfg.Store, p.Now}})
	}
}

// order starts an order for those of the hosts that are not backing off.
func (p *planner) order(r request, hosts []string) {
	if slices.ContainsFunc(hosts, func(host string) bool { return p.busy[host] }) {
		return
	}
	r.hosts = slices.DeleteFunc(hosts, func(host string) bool { return !p.reached(p.records[host].retryAt) })
	r.sound = slices.DeleteFunc(slices.Clone(r.covered), func(host string) bool { return p.records[host].attempts >= patience })
	if !r.worthwhile(r.hosts) || p.running[ordering] >= maxTasks {
		return
	}
	account, ok := p.account()
	if !ok {
		return
	}
	var writes controller.Atomic
	for _, host := range r.hosts {
		record := p.records[host]
		record.attempts++
		record.thumbprint, record.retryAt = account.thumbprint, p.Now.Add(backOff(record.attempts))
		writes, p.busy[host] = append(writes, record.write(host)), true
	}
	name := string(ordering) + r.secret.String()
	writes[0].Start = &controller.Start{Name: name, Work: order{r, p.cfg, account.key, p.replaced(r)}}
	p.running[ordering]++
	p.kept[name] = true
	p.add(writes)
}

// replaced returns the certificate that an order renews, or nil.
func (p *planner) replaced(r request) *x509.Certificate {
	task := p.Tasks[string(asking)+r.secret.String()]
	if answer, _ := task.Outcome.(advice); r.due && !answer.renewAt.IsZero() {
		return task.Work.(question).leaf
	}
	return nil
}

// account returns the cluster's key for the authority, once a task has read it or made it.
func (p *planner) account() (_ account, ok bool) {
	const name = string(registering)
	task, started := p.Tasks[name]
	a, ok := task.Outcome.(account)
	first := !p.kept[name]
	p.kept[name] = true
	if !ok && first && !task.Running() && (!started || p.reached(task.Ended.Add(localRetry))) {
		p.add(controller.Start{Name: name, Work: accountLoad{p.cfg.Store}})
	}
	return a, ok
}

// tidyRecords stops the answers for orders that a restart cut short, and removes the records that have lapsed.
func (p *planner) tidyRecords() {
	for _, host := range slices.Sorted(maps.Keys(p.records)) {
		switch r := p.records[host]; {
		case p.busy[host]:
		case p.reached(r.retryAt.Add(recordLife)):
			p.add(controller.Delete(r.stored).IfUnchanged())
		case r.thumbprint != "":
			r.thumbprint = ""
			p.add(r.write(host))
		}
	}
}
