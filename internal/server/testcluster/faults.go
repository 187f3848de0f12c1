package testcluster

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"k8s.io/apiserver/pkg/endpoints/request"

	"github.com/wherry-k8s/wherry/internal/api"
)

// A Fault is something that production does to a call. Package wherrytest says what each means.
type Fault string

// The faults.
const (
	Conflict        Fault = "conflict"
	TooManyRequests Fault = "too-many-requests"
	Unavailable     Fault = "unavailable"
	Timeout         Fault = "timeout"
	Restart         Fault = "restart"
	Lag             Fault = "lag"
	Expired         Fault = "expired"
)

var (
	writeVerbs = []string{"create", "update", "patch", "delete", "deletecollection"}
	allVerbs   = append([]string{"get", "list", "watch"}, writeVerbs...)
)

// verbs returns those whose calls can meet a fault.
func (f Fault) verbs() []string {
	switch f {
	case Conflict:
		return []string{"update", "patch", "delete"}
	case Timeout:
		return writeVerbs
	case Lag, Expired:
		return []string{"watch"}
	case TooManyRequests, Unavailable, Restart:
		return allVerbs
	}
	return nil
}

// An aim is a fault for the next call of a verb on a resource.
type aim struct {
	fault          Fault
	verb, resource string
}

func (a aim) String() string { return fmt.Sprintf("%s at %s %s", a.fault, a.verb, a.resource) }

// resourceOf names what a call is about, as in "deployments.apps/status".
func resourceOf(info *request.RequestInfo) string {
	return strings.TrimSuffix(strings.TrimSuffix(info.Resource+"."+info.APIGroup, ".")+"/"+info.Subresource, "/")
}

func (a aim) hits(info *request.RequestInfo) bool {
	withoutGroup := strings.TrimSuffix(info.Resource+"/"+info.Subresource, "/")
	return a.verb == info.Verb && (a.resource == withoutGroup || a.resource == resourceOf(info))
}

// maxTold is how many of the latest faults an explanation lists.
const maxTold = 25

// faults holds what is in store for the clients.
type faults struct {
	mu      sync.Mutex
	aims    []aim
	hostile map[string]*hostile // by group
	watches map[*watch]bool
	// downUntil has the clients for which the server is restarting.
	downUntil map[string]time.Time
	met       []string
}

// Inject has the next call of a verb on a resource meet a fault. Watches that are open meet theirs now.
func (c *Cluster) Inject(fault Fault, verb, resource string) error {
	if verbs := fault.verbs(); verbs == nil {
		return fmt.Errorf("there is no fault %q: use conflict, too-many-requests, unavailable, timeout, restart, lag or expired", fault)
	} else if !slices.Contains(verbs, verb) {
		return fmt.Errorf("the fault %s cannot be aimed at %q: use %s", fault, verb, strings.Join(verbs, ", "))
	}
	f, wanted, met := &c.faults, aim{fault, verb, resource}, false
	f.mu.Lock()
	defer f.mu.Unlock()
	for w := range f.watches {
		if wanted.hits(w.call.Info) && (fault == Lag || fault == Expired) {
			c.befallLocked(w, fault)
			met = true
		}
	}
	if !met {
		f.aims = append(f.aims, wanted)
	}
	return nil
}

// chooseLocked returns the fault that a call is to meet, if any.
func (f *faults) chooseLocked(call *api.Call) (fault Fault, aimed bool) {
	if i := slices.IndexFunc(f.aims, func(a aim) bool { return a.hits(call.Info) }); i >= 0 {
		fault = f.aims[i].fault
		f.aims = slices.Delete(f.aims, i, i+1)
		return fault, true
	}
	if h := f.hostile[clientOf(call.User)]; h != nil {
		return h.choose(call.Info), false
	}
	return "", false
}

func (f *faults) noteLocked(fault Fault, info *request.RequestInfo) {
	line := strings.TrimSpace(fmt.Sprint(aim{fault, info.Verb, resourceOf(info)}, " ", info.Name))
	f.met = append(f.met[max(len(f.met)-maxTold+1, 0):], line)
}

// unmet tells of the aims that have hit nothing, since a test that counts on one would pass for no reason.
func (f *faults) unmet() (err error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, a := range f.aims {
		err = errors.Join(err, fmt.Errorf("no call met the fault %s", a))
	}
	return err
}
