package https

import (
	"fmt"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/wherry-k8s/wherry/internal/controller"
	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/names"
	"github.com/wherry-k8s/wherry/internal/objects"
)

// reminder is how often a warning is repeated. Events last an hour, and `wherry why` reads them.
const reminder = 30 * time.Minute

// The problems that need no authority to find them.
const (
	noEmail = "the server has no account with an authority" + objects.RemedyMark +
		"start it with --acme-email ADDRESS"
	wildcard = "a wildcard cannot be proved over HTTP" + objects.RemedyMark +
		"name each host, or put a certificate of your own in a Secret that spec.tls names"
	heldElsewhere = "an older Ingress of another namespace has this host" + objects.RemedyMark +
		"choose another host, or move the Ingress to that namespace"
	mixed = "a local name cannot share a certificate with public ones" + objects.RemedyMark +
		"give it an entry of its own in spec.tls, with another Secret"
	tooMany = "its Secret has more hosts than the 100 that one certificate can hold" + objects.RemedyMark +
		"divide them among several Secrets"
)

// judgeForeign warns of a Secret that is not Wherry's only if it falls short, since it may be just what its owner wants.
func (p *planner) judgeForeign(w *want) map[string]string {
	problems := map[string]string{}
	for _, host := range w.hosts {
		var fault string
		switch {
		case w.leaf == nil:
			fault = "holds no certificate with its key"
		case !w.covers(host):
			fault = "holds a certificate for other names"
		case p.reached(lifeSpent(w.leaf, 8, 9)):
			fault = "holds a certificate that ends at " + timestamp(w.leaf.NotAfter)
		default:
			continue
		}
		problems[host] = fmt.Sprintf("Secret %q, which Wherry did not make and will not overwrite, %s%s%s",
			w.key.Name, fault, objects.RemedyMark, "replace the certificate, or delete the Secret to have one issued")
	}
	return problems
}

// refusalOf returns, as a problem, why the last plan could not write a Secret or a host's record.
func (p *planner) refusalOf(w *want, host string) string {
	record := kinds.ConfigMaps.Key(metav1.NamespaceSystem, objects.OrderRecordName(host))
	for _, r := range p.Refusals {
		if r.Key == w.key || r.Key == record {
			return clip(r.Err.Error()) + objects.RemedyMark + "change the policy, webhook or quota that refuses the write"
		}
	}
	return ""
}

// report keeps the latest event about each host true.
func (p *planner) report(w *want, problems map[string]string) {
	for _, a := range w.asks {
		last := p.eventsIn(w.key.Namespace)[objects.HostOf{Ingress: a.by.GetUID(), Host: a.host}]
		warned := last != nil && last.Type == corev1.EventTypeWarning
		var event controller.Event
		switch problem := problems[a.host]; {
		case problem != "":
			event = controller.Warning(a.by, "CertificateFailed", "%s: %s", a.host, problem)
			p.add(controller.WakeAt(p.Now.Add(reminder)))
		case warned && w.undecided: // The warning may be of a renewal that is still due.
			continue
		case w.covers(a.host) && (warned || p.isNew(w)):
			event = controller.Normal(a.by, "CertificateReady", "%s: Secret %q has a certificate until %s",
				a.host, w.key.Name, timestamp(w.leaf.NotAfter))
		case warned:
			event = controller.Normal(a.by, "CertificatePending", "%s: a certificate is on its way", a.host)
		default:
			continue
		}
		if last == nil || last.Message != event.Message || warned && p.reached(last.LastTimestamp.Add(reminder)) {
			p.add(event)
		}
	}
}

func (p *planner) isNew(w *want) bool {
	issued, _ := time.Parse(time.RFC3339, w.secret.Annotations[names.CertificateIssued])
	return p.Now.Sub(issued) < reminder
}

func (p *planner) eventsIn(namespace string) objects.CertificateEvents {
	if p.events[namespace] == nil {
		p.events[namespace] = objects.CertificateEvents{}
		for e := range kinds.Events.List(p, namespace) {
			p.events[namespace].Add(e)
		}
	}
	return p.events[namespace]
}
