package testcluster

import (
	"cmp"
	"context"
	"errors"
	"net/http"
	"slices"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apiserver/pkg/endpoints/request"

	"github.com/wherry-k8s/wherry/internal/api"
	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/store"
)

const (
	// downtime is how long a restart takes, and aimedLag how long a watch lags when it is told to.
	downtime, aimedLag = 200 * time.Millisecond, time.Second
)

var errDisconnected = errors.New("the server is restarting")

// A watch is one that is open. faults.mu guards its lag.
type watch struct {
	call *api.Call
	end  context.CancelCauseFunc
	lag  time.Duration // of its next batch
}

// withFaults serves a call, after whatever is to happen to it. Discovery is spared, since a program that cannot start tests nothing.
func (c *Cluster) withFaults(call *api.Call, serve func(*api.Call) error) error {
	if !call.Info.IsResourceRequest {
		return serve(call)
	}
	f, client := &c.faults, clientOf(call.User)
	f.mu.Lock()
	if time.Now().Before(f.downUntil[client]) {
		f.mu.Unlock()
		call.Disconnect()
		return errDisconnected
	}
	fault, aimed := f.chooseLocked(call)
	if fault != "" && !slices.Contains([]Fault{Lag, Expired}, fault) {
		f.noteLocked(fault, call.Info)
	}
	if fault == Expired && !aimed {
		c.expireOneLocked(client, call)
		fault = ""
	}
	f.mu.Unlock()

	switch fault {
	case Conflict:
		c.touch(call)
	case TooManyRequests:
		retryAfter := 1
		if aimed { // Or client-go would try again by itself, and the test's code would see nothing.
			retryAfter = 0
		}
		return apierrors.NewTooManyRequests("Too many requests, please try again later.", retryAfter)
	case Unavailable:
		return apierrors.NewServiceUnavailable("the server is currently unable to handle the request")
	case Timeout:
		_ = call.Unanswered(serve) // The client is not to know.
		return apierrors.NewTimeoutError("request did not complete within the allotted timeout", 0)
	case Restart:
		c.restart(client, call, serve)
		return errDisconnected
	}
	if call.Info.Verb == "watch" {
		return c.serveWatch(call, serve, fault)
	}
	return serve(call)
}

// kindOf returns the kind that a call names, or nil.
func (c *Cluster) kindOf(info *request.RequestInfo) *kinds.Kind {
	return c.Registry.Catalog.ByGVR(schema.GroupVersionResource{Group: info.APIGroup, Version: info.APIVersion, Resource: info.Resource})
}

// touch has another writer get to a call's object first. The conflict is then a real one: it
// comes only to a write that names a resourceVersion, and watchers hear of the change.
func (c *Cluster) touch(call *api.Call) {
	info := call.Info
	k := c.kindOf(info)
	if k == nil {
		return
	}
	state, err := c.Store.Update(func(tx *store.Tx) error {
		key := k.Key(info.Namespace, info.Name)
		if obj := tx.Get(key); obj != nil {
			tx.Put(key, kinds.Shallow(obj))
		}
		return nil
	})
	if err == nil {
		_ = state.Wait(call.Context()) // If that has ended, so has the call.
	}
}

// restart has the server go away for one client, just after it has carried out a write.
func (c *Cluster) restart(client string, call *api.Call, serve func(*api.Call) error) {
	f := &c.faults
	f.mu.Lock()
	if f.downUntil == nil {
		f.downUntil = map[string]time.Time{}
	}
	f.downUntil[client] = time.Now().Add(downtime)
	for w := range f.watches {
		if clientOf(w.call.User) == client {
			c.traffic.expectWatch(w.call)
			w.call.Disconnect()
			delete(f.watches, w)
		}
	}
	f.mu.Unlock()
	defer call.Disconnect()
	if slices.Contains(writeVerbs, call.Info.Verb) {
		call.Request = call.Request.WithContext(context.WithoutCancel(call.Context()))
		_ = call.Unanswered(serve)
	}
}

// expireOneLocked ends the client's watch of what a call writes, or else its first.
func (c *Cluster) expireOneLocked(client string, call *api.Call) {
	var own []*watch
	for w := range c.faults.watches {
		if clientOf(w.call.User) == client {
			own = append(own, w)
		}
	}
	slices.SortFunc(own, func(a, b *watch) int { return cmp.Compare(a.call.Info.Path, b.call.Info.Path) })
	if len(own) > 0 {
		i := slices.IndexFunc(own, func(w *watch) bool { return w.call.Info.Resource == call.Info.Resource })
		c.befallLocked(own[max(i, 0)], Expired)
	}
}

func (c *Cluster) befallLocked(w *watch, fault Fault) {
	c.faults.noteLocked(fault, w.call.Info)
	if fault == Lag {
		w.lag = aimedLag
		return
	}
	c.traffic.expectWatch(w.call)
	w.end(store.ErrExpired)
	delete(c.faults.watches, w)
}

func (c *Cluster) serveWatch(call *api.Call, serve func(*api.Call) error, fault Fault) error {
	ctx, end := context.WithCancelCause(call.Context())
	defer end(nil)
	call.Request = call.Request.WithContext(ctx)
	f, w := &c.faults, &watch{call: call, end: end}
	if call.Request.Header.Get("Upgrade") == "" {
		call.Writer = &watchWriter{ResponseWriter: call.Writer, cluster: c, watch: w, ended: ctx.Done()}
	}
	c.traffic.noteWatch(call)
	f.mu.Lock()
	if f.watches == nil {
		f.watches = map[*watch]bool{}
	}
	f.watches[w] = true
	if fault != "" {
		c.befallLocked(w, fault)
	}
	f.mu.Unlock()
	defer func() {
		f.mu.Lock()
		defer f.mu.Unlock()
		delete(f.watches, w)
	}()
	return serve(call)
}

// A watchWriter passes on a watch's batches of events, late if they are to lag.
type watchWriter struct {
	http.ResponseWriter
	cluster *Cluster
	watch   *watch
	ended   <-chan struct{}
}

func (w *watchWriter) Unwrap() http.ResponseWriter { return w.ResponseWriter }

func (w *watchWriter) Write(events []byte) (int, error) {
	f, call := &w.cluster.faults, w.watch.call
	defer w.cluster.traffic.busy(call)()
	f.mu.Lock()
	lag := w.watch.lag
	w.watch.lag = 0
	if h := f.hostile[clientOf(call.User)]; h != nil && lag == 0 {
		if lag = h.lag(call.Info); lag > 0 {
			f.noteLocked(Lag, call.Info)
		}
	}
	f.mu.Unlock()
	if lag > 0 {
		select {
		case <-time.After(lag):
		case <-w.ended:
		}
	}
	return w.ResponseWriter.Write(events)
}
