package api

import (
	"fmt"
	"hash/maphash"

	"golang.org/x/sync/semaphore"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/wherry-k8s/wherry/internal/base/weight"
)

const (
	// maxWeight is what one request may take once it is decoded, on a large machine.
	maxWeight = 256 << 20
	// lightWeight is what a request may take without waiting for room. The limit on requests in flight bounds those.
	lightWeight = 512 << 10
	// These are what one value is taken to need, on its way to the store. Lists of containers and
	// the schemas of definitions measure 600 to 1,400 bytes, and custom resources 200 to 1,100.
	builtinValueCost = 1024
	customValueCost  = 512
	// storedFactor is what changing a stored object is taken to need, for each of its bytes.
	storedFactor = 32
)

// workspace bounds the memory that requests take between their decoding and their answer.
type workspace struct {
	largest int64
	room    *semaphore.Weighted
	// A user waits for room with one request at a time, so that a flood delays others by only that one.
	// The users whose names have the same hash share a turn.
	turns [256]*semaphore.Weighted
}

func newWorkspace(size int64) *workspace {
	w := &workspace{largest: min(size, maxWeight), room: semaphore.NewWeighted(size)}
	for i := range w.turns {
		w.turns[i] = semaphore.NewWeighted(1)
	}
	return w
}

// admit refuses a document that is too deep or too heavy. For the first that is
// not light, it waits for room, which the call keeps until its answer begins.
func (c *Call) admit(w weight.Weight) error {
	largest, cost := c.server.workspace.largest, c.valueCost()
	switch {
	case w.Depth > maxDepth:
		return apierrors.NewBadRequest(fmt.Sprintf("the document nests deeper than %d levels", maxDepth))
	case w.Values > largest/cost:
		return apierrors.NewRequestEntityTooLargeError(fmt.Sprintf("the document has over %d values", largest/cost))
	case w.Bytes(cost) > largest:
		return apierrors.NewRequestEntityTooLargeError("the document nests too deeply for its size, or under keys that are too long")
	case c.room > 0:
		return nil
	case w.Expands:
		return c.takeRoom(largest)
	}
	return c.takeRoom(min(largest, w.Bytes(cost)+storedFactor*c.storedSize()))
}

func (c *Call) valueCost() int64 {
	if c.Kind != nil && c.Kind.Custom() {
		return customValueCost
	}
	return builtinValueCost
}

// storedSize returns the size of the object that the call addresses, if there is one.
func (c *Call) storedSize() int64 {
	if c.Kind == nil || c.Info.Name == "" {
		return 0
	}
	return int64(c.server.store.Durable().Size(c.Kind.Key(c.Namespace, c.Info.Name)))
}

func (c *Call) takeRoom(size int64) error {
	if size <= lightWeight {
		return nil
	}
	w := c.server.workspace
	turn := w.turns[maphash.String(cacheSeed, c.User.GetName())%uint64(len(w.turns))]
	if turn.Acquire(c.Context(), 1) != nil {
		return errTooManyRequests()
	}
	defer turn.Release(1)
	if w.room.Acquire(c.Context(), size) != nil {
		return errTooManyRequests()
	}
	c.room = size
	return nil
}

func (c *Call) leaveRoom() {
	if c.room > 0 {
		c.server.workspace.room.Release(c.room)
		c.room = 0
	}
}
