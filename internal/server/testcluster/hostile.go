package testcluster

import (
	"fmt"
	"hash/fnv"
	"math/rand/v2"
	"slices"
	"time"

	"k8s.io/apiserver/pkg/endpoints/request"
)

// odds has, in percent, how many of the calls that can meet each fault do. Expired stands for one of
// the client's watches ending just before a write, so that it misses the event.
var odds = []struct {
	fault   Fault
	verbs   []string
	percent int
}{
	{Conflict, []string{"update", "patch"}, 20},
	{Timeout, writeVerbs, 15},
	{Unavailable, allVerbs, 3},
	{TooManyRequests, allVerbs, 3},
	{Expired, writeVerbs, 2},
	{Restart, writeVerbs, 1},
}

const (
	// lagPercent of a hostile client's batches of events wait, for up to maxLag.
	lagPercent, maxLag = 35, 300 * time.Millisecond
	// maxInARow keeps a client from losing for ever at one kind of call.
	maxInARow = 2
	// calmCalls follow each loss of a watch. Informers double their wait at each, and a test would only sit through it.
	calmCalls = 40
)

// A hostile client meets faults at random. Each verb and resource has a sequence of its own,
// so a seed gives the same faults however the client's goroutines interleave.
type hostile struct {
	seed      uint64
	sequences map[string]*sequence
	calm      int
}

type sequence struct {
	*rand.Rand
	inARow int
}

// addHostile returns the group of a new client.
func (f *faults) addHostile(seed uint64) string {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.hostile == nil {
		f.hostile = map[string]*hostile{}
	}
	group := fmt.Sprint(hostileGroup, len(f.hostile))
	f.hostile[group] = &hostile{seed: seed, sequences: map[string]*sequence{}}
	return group
}

func (h *hostile) sequence(name string) *sequence {
	if h.sequences[name] == nil {
		hash := fnv.New64a()
		_, _ = hash.Write([]byte(name)) // It never fails.
		h.sequences[name] = &sequence{Rand: rand.New(rand.NewPCG(h.seed, hash.Sum64()))}
	}
	return h.sequences[name]
}

func (h *hostile) choose(info *request.RequestInfo) (fault Fault) {
	s := h.sequence(info.Verb + " " + resourceOf(info))
	roll := s.IntN(100)
	for _, chance := range odds {
		if !slices.Contains(chance.verbs, info.Verb) {
			continue
		}
		roll -= chance.percent
		if roll < 0 {
			fault = chance.fault
			break
		}
	}
	h.calm--
	losesWatch := fault == Expired || fault == Restart
	if fault == "" || s.inARow == maxInARow || losesWatch && h.calm > 0 {
		s.inARow = 0
		return ""
	}
	s.inARow++
	if losesWatch {
		h.calm = calmCalls
	}
	return fault
}

// lag returns how long a watch's next batch of events is to wait.
func (h *hostile) lag(info *request.RequestInfo) time.Duration {
	s := h.sequence("events " + resourceOf(info))
	if s.IntN(100) >= lagPercent {
		return 0
	}
	return maxLag/3 + time.Duration(s.Int64N(int64(maxLag*2/3)))
}
