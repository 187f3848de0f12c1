package https

import (
	"bytes"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/wherry-k8s/wherry/internal/controller"
	"github.com/wherry-k8s/wherry/internal/names"
	"github.com/wherry-k8s/wherry/internal/objects"
	"github.com/wherry-k8s/wherry/internal/store"
)

// A request asks an authority to fill a Secret.
type request struct {
	secret store.Key
	issuer string
	hosts  []string
	// covered are the wanted hosts that the Secret's certificate has now.
	covered []string
	// sound are those of them that have not been failing for long.
	sound []string
	// due says that it should be renewed, and urgent that it is nearly spent.
	due, urgent bool
}

// worthwhile reports whether a certificate for just these hosts is better than the Secret's.
// While that has time left, a failing host is dropped only for the sake of a new one, and not at its first failure.
func (r request) worthwhile(hosts []string) bool {
	if adds := !contains(r.covered, hosts); adds {
		return r.urgent || contains(hosts, r.sound)
	}
	return r.due && len(hosts) > 0 && (r.urgent || contains(hosts, r.covered))
}

func contains(all, some []string) bool {
	return !slices.ContainsFunc(some, func(host string) bool { return !slices.Contains(all, host) })
}

// An outcome is how a request ended.
type outcome struct {
	// data is for the Secret, and nil unless a certificate was issued, for hosts.
	data     map[string][]byte
	hosts    []string
	failures map[string]failure
}

// follow counts a task that runs, and puts away the outcome of one that has ended. It keeps the task until that is done.
func (p *planner) follow(name string, wants []*want) {
	task := p.Tasks[name]
	result, finished := task.Outcome.(outcome)
	switch work := task.Work.(type) {
	case question:
		p.count(asking, task)
	case signature:
		p.count(signing, task)
		storing := p.store(work.request, result, wants)
		p.kept[name] = task.Running() || storing || !finished && !p.reached(task.Ended.Add(localRetry))
	case order:
		p.count(ordering, task)
		pending := p.store(work.request, result, wants)
		// The records wait for the Secret. If that is refused and the server restarts, they still space the orders out.
		if finished && !pending {
			pending = p.settle(work.hosts, result.failures)
		}
		p.kept[name] = task.Running() || pending
		for _, host := range work.hosts {
			p.busy[host] = p.busy[host] || p.kept[name]
		}
	}
}

func (p *planner) count(kind taskKind, task controller.Task) {
	if task.Running() {
		p.running[kind]++
	}
}

// store writes a new certificate to its Secret, and reports whether that is still to be done.
func (p *planner) store(r request, result outcome, wants []*want) (pending bool) {
	i := slices.IndexFunc(wants, func(w *want) bool { return w.key == r.secret })
	if result.data == nil || i < 0 || wants[i].foreign() {
		return false
	}
	if slices.ContainsFunc(result.hosts, func(host string) bool { return p.holders.denies(r.secret.Namespace, host) }) {
		return false
	}
	fill := func(secret *corev1.Secret) {
		metav1.SetMetaDataAnnotation(&secret.ObjectMeta, names.CertificateDigest, objects.CertificateDigest(result.data[corev1.TLSCertKey]))
		metav1.SetMetaDataAnnotation(&secret.ObjectMeta, names.CertificateIssuer, r.issuer)
		metav1.SetMetaDataAnnotation(&secret.ObjectMeta, names.CertificateIssued, timestamp(p.Now))
		if secret.Data == nil {
			secret.Data = map[string][]byte{}
		}
		delete(secret.Data, authorityCert)
		for key, value := range result.data {
			secret.Data[key] = bytes.Clone(value)
		}
	}
	switch old := wants[i].secret; {
	case old == nil:
		secret := &corev1.Secret{Type: corev1.SecretTypeTLS}
		secret.Namespace, secret.Name = r.secret.Namespace, r.secret.Name
		fill(secret)
		p.add(controller.Create(secret))
	case bytes.Equal(old.Data[corev1.TLSCertKey], result.data[corev1.TLSCertKey]):
		return false
	default:
		p.add(controller.Update(old, fill))
	}
	return true
}

// settle ends the answers for an order's hosts, and reports whether that is still to be done.
func (p *planner) settle(hosts []string, failures map[string]failure) (pending bool) {
	for _, host := range hosts {
		r := p.records[host]
		if r.thumbprint == "" {
			continue
		}
		pending = true
		f, failed := failures[host]
		if !failed {
			p.add(controller.Delete(r.stored))
			continue
		}
		// The stored time has whole seconds, and must not fall short of what the authority asked for.
		r.thumbprint, r.retryAt = "", p.Now.Add(max(backOff(r.attempts), f.retryAfter+time.Second))
		r.problem = fmt.Sprintf("%s%s%s. The next attempt is at %s", f.cause, objects.RemedyMark, f.remedy, timestamp(r.retryAt))
		p.add(r.write(host))
	}
	return pending
}
