package testcluster

import (
	"encoding/json"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"strings"
	"sync"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apiserver/pkg/authentication/serviceaccount"
	"k8s.io/apiserver/pkg/authorization/authorizer"

	"github.com/wherry-k8s/wherry/internal/api"
	"github.com/wherry-k8s/wherry/internal/store"
)

const (
	// maxRemembered bounds each of the journal's tables.
	maxRemembered = 10_000
	// An object is in a hot loop after hotWrites with no pause as long as hotPause.
	hotWrites, hotPause = 30, time.Second
)

// journal is what the clients have done that may explain a failure.
type journal struct {
	mu       sync.Mutex
	refusals []*refusal // the latest last
	bursts   map[string]*burst
	// asked has the requests of ServiceAccounts, and whether the last of each was allowed.
	asked map[accountRequest]bool
}

type refusal struct {
	text  string
	count int
}

// A burst is the writes to one object since they last paused. It is kept once it is hot.
type burst struct {
	writes       int
	first, last  time.Time
	writers      map[string]bool
	changedField map[string]bool
}

type accountRequest struct {
	user                                                      string
	verb, group, resource, subresource, namespace, name, path string
}

// record serves a call, and notes what became of it.
func (c *Cluster) record(call *api.Call, serve func(*api.Call) error) error {
	info, j := call.Info, &c.journal
	if strings.HasPrefix(call.User.GetName(), serviceaccount.ServiceAccountUsernamePrefix) {
		call.OnAuthorize = j.noteRequest
	}
	before := c.Store.Durable()
	err := serve(call)
	what := strings.TrimSpace(resourceOf(info) + " " + strings.Trim(info.Namespace+"/"+info.Name, "/"))
	writer, _, _ := strings.Cut(call.Request.UserAgent(), "/")
	switch {
	case err != nil && info.IsResourceRequest && (info.Verb != "get" || !apierrors.IsNotFound(err)):
		j.noteRefusal(fmt.Sprintf("%s %s, by %s: %v", info.Verb, what, writer, err))
	case err == nil && info.Name != "" && slices.Contains(writeVerbs, info.Verb):
		j.noteWrite(what, writer, func() []string {
			k := c.kindOf(info)
			if k == nil {
				return nil
			}
			key := k.Key(info.Namespace, info.Name)
			return changedFields(before.Get(key), c.Store.Durable().Get(key))
		})
	}
	return err
}

func (j *journal) noteRequest(a authorizer.AttributesRecord, allowed bool) {
	asked := accountRequest{a.User.GetName(), a.Verb, a.APIGroup, a.Resource, a.Subresource, a.Namespace, a.Name, ""}
	if !a.ResourceRequest {
		asked.path = a.Path
	}
	j.mu.Lock()
	defer j.mu.Unlock()
	if j.asked == nil {
		j.asked = map[accountRequest]bool{}
	}
	if len(j.asked) >= maxRemembered { // Few rights depend on a name, and what is left is few.
		asked.name = ""
	}
	if len(j.asked) < 2*maxRemembered {
		j.asked[asked] = allowed
	}
}

func (j *journal) requestsOf(user string) (allowed, denied []authorizer.AttributesRecord) {
	j.mu.Lock()
	defer j.mu.Unlock()
	for r, wasAllowed := range j.asked {
		asked := authorizer.AttributesRecord{
			Verb: r.verb, APIGroup: r.group, Resource: r.resource, Subresource: r.subresource, Namespace: r.namespace, Name: r.name,
			Path: r.path, ResourceRequest: r.path == "",
		}
		if r.user == user && wasAllowed {
			allowed = append(allowed, asked)
		} else if r.user == user {
			denied = append(denied, asked)
		}
	}
	return allowed, denied
}

func (j *journal) noteRefusal(text string) {
	j.mu.Lock()
	defer j.mu.Unlock()
	latest := &refusal{text: text}
	if i := slices.IndexFunc(j.refusals, func(r *refusal) bool { return r.text == text }); i >= 0 {
		latest = j.refusals[i]
		j.refusals = slices.Delete(j.refusals, i, i+1)
	}
	latest.count++
	j.refusals = append(j.refusals[max(len(j.refusals)-maxListed+1, 0):], latest)
}

// noteWrite asks what a write has changed only in the few before its object turns hot.
func (j *journal) noteWrite(object, writer string, changed func() []string) {
	j.mu.Lock()
	defer j.mu.Unlock()
	now := time.Now()
	if j.bursts == nil {
		j.bursts = map[string]*burst{}
	} else if len(j.bursts) >= maxRemembered {
		maps.DeleteFunc(j.bursts, func(_ string, b *burst) bool { return b.writes < hotWrites })
	}
	b := j.bursts[object]
	if b == nil || b.writes < hotWrites && now.Sub(b.last) >= hotPause {
		b = &burst{first: now, writers: map[string]bool{}, changedField: map[string]bool{}}
		j.bursts[object] = b
	}
	b.writes, b.last = b.writes+1, now
	if b.writes > hotWrites-5 && b.writes <= hotWrites {
		b.writers[writer] = true
		for _, field := range changed() {
			b.changedField[field] = true
		}
	}
}

// changedFields returns the paths at which two versions of an object differ, besides the server's own bookkeeping.
func changedFields(before, after store.Object) (paths []string) {
	if before == nil || after == nil {
		return []string{"whether it exists"}
	}
	var compare func(path string, a, b any)
	compare = func(path string, a, b any) {
		inA, isMap := a.(map[string]any)
		inB, _ := b.(map[string]any)
		switch {
		case slices.Contains([]string{".metadata.resourceVersion", ".metadata.managedFields", ".metadata.generation"}, path):
		case isMap && inB != nil:
			either := maps.Clone(inA)
			maps.Copy(either, inB)
			for name := range either {
				compare(path+"."+name, inA[name], inB[name])
			}
		case !reflect.DeepEqual(a, b):
			paths = append(paths, strings.TrimPrefix(path, "."))
		}
	}
	compare("", fieldsOf(before), fieldsOf(after))
	return paths
}

func fieldsOf(obj store.Object) (fields map[string]any) {
	text, _ := json.Marshal(obj) // What is stored can be encoded, and read again.
	_ = json.Unmarshal(text, &fields)
	return fields
}

func (j *journal) refusalLines() (lines []string) {
	j.mu.Lock()
	defer j.mu.Unlock()
	for _, r := range j.refusals {
		lines = append(lines, r.text+times(r.count))
	}
	return lines
}

func (j *journal) hotLoopLines() (lines []string) {
	j.mu.Lock()
	defer j.mu.Unlock()
	for _, object := range slices.Sorted(maps.Keys(j.bursts)) {
		b, changes := j.bursts[object], "nothing"
		if len(b.changedField) > 0 {
			changes = strings.Join(slices.Sorted(maps.Keys(b.changedField)), ", ")
		}
		if b.writes >= hotWrites && len(lines) < maxListed {
			lines = append(lines, fmt.Sprintf("%s was written %d times in %s by %s, changing %s", object, b.writes,
				b.last.Sub(b.first).Round(time.Millisecond), strings.Join(slices.Sorted(maps.Keys(b.writers)), " and "), changes))
		}
	}
	return lines
}

func times(n int) string {
	if n <= 1 {
		return ""
	}
	return fmt.Sprintf(" (%d times)", n)
}
