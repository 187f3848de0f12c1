//go:build linux

package e2e

import (
	"context"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"math"
	"math/rand/v2"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/anishathalye/porcupine"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"
)

var faultRounds = flag.Int("fault-rounds", 1, "how many times to put the leader through each fault")

const (
	registers = 3
	// Each client makes at most this many calls a second, and this many in a round of faults.
	callsPerSecond = 25
	callsPerRound  = 5000
)

// operation is a call on a register, which is a ConfigMap. Every value is written by one call.
type operation struct {
	verb      string // get, put or swap
	register  int
	old, next int
}

type outcome struct {
	value            int
	refused, unknown bool
}

func registerModel() porcupine.Model {
	return porcupine.Model{
		Partition: func(history []porcupine.Operation) [][]porcupine.Operation {
			parts := make([][]porcupine.Operation, registers)
			for _, op := range history {
				i := op.Input.(operation).register
				parts[i] = append(parts[i], op)
			}
			return parts
		},
		Init: func() any { return 0 },
		Step: func(state, input, output any) (bool, any) {
			switch value, op, got := state.(int), input.(operation), output.(outcome); {
			case op.verb == "get":
				return got.value == value, value
			case op.verb == "swap" && op.old != value:
				return got.refused || got.unknown, value
			default:
				return !got.refused, op.next
			}
		},
	}
}

// An operationLog records what concurrent clients ask and hear. They never retry.
type operationLog struct {
	began   time.Time
	values  atomic.Int64
	written atomic.Int64 // acknowledged writes

	mu         sync.Mutex
	operations []porcupine.Operation
}

type caller struct {
	*operationLog
	client *http.Client
	host   string
}

func (h *operationLog) through(r replica) caller {
	config := r.restConfig()
	config.Timeout = patience
	config.Proxy = http.ProxyURL(nil) // which also gives it connections of its own
	client, err := rest.HTTPClientFor(config)
	r.must("", err)
	return caller{h, client, config.Host}
}

// call returns the register's value, if it learnt it.
func (c caller) call(ctx context.Context, op operation) (value int, ok bool) {
	op.next = int(c.values.Add(1))
	record := porcupine.Operation{Input: op, Call: int64(time.Since(c.began))}
	got, certainlyNot := c.send(ctx, op)
	record.Output, record.Return = got, int64(time.Since(c.began))
	if certainlyNot || got.unknown && op.verb == "get" {
		return 0, false // were such a write ever read, the check would fail
	}
	ok = !got.unknown && !got.refused
	if got.unknown {
		record.Return = math.MaxInt64
	} else if ok && op.verb != "get" {
		c.written.Add(1)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.operations = append(c.operations, record)
	return got.value, ok
}

func (c caller) send(ctx context.Context, op operation) (got outcome, certainlyNot bool) {
	method, body := http.MethodPatch, fmt.Sprintf(`[{"op":"replace","path":"/data/v","value":"%d"}]`, op.next)
	switch op.verb {
	case "get":
		method, body = http.MethodGet, ""
	case "swap":
		body = fmt.Sprintf(`[{"op":"test","path":"/data/v","value":"%d"},`, op.old) + body[1:]
	}
	req, _ := http.NewRequestWithContext(ctx, method,
		fmt.Sprint(c.host, "/api/v1/namespaces/default/configmaps/r", op.register), strings.NewReader(body))
	req.Header.Set("Content-Type", "application/json-patch+json")
	resp, err := c.client.Do(req)
	if err != nil {
		return outcome{unknown: true}, errors.Is(err, syscall.ECONNREFUSED)
	}
	defer func() { _ = resp.Body.Close() }()
	if resp.StatusCode != http.StatusOK {
		var status metav1.Status
		_ = json.NewDecoder(resp.Body).Decode(&status) // with no message, the outcome is unknown
		refused := resp.StatusCode == http.StatusUnprocessableEntity
		return outcome{refused: refused, unknown: !refused},
			resp.Header.Get("Retry-After") != "" || strings.Contains(status.Message, "cannot serve") ||
				strings.Contains(status.Message, "nothing was stored")
	}
	var register corev1.ConfigMap
	err = json.NewDecoder(resp.Body).Decode(&register)
	got.value, _ = strconv.Atoi(register.Data["v"])
	return outcome{value: got.value, unknown: err != nil}, false
}

func (c caller) run(ctx context.Context, rng *rand.Rand) {
	pace := time.NewTicker(time.Second / callsPerSecond)
	defer pace.Stop()
	var last [registers]int
	for range callsPerRound * *faultRounds {
		select {
		case <-ctx.Done():
			return
		case <-pace.C:
		}
		op := operation{verb: []string{"get", "get", "put", "swap"}[rng.IntN(4)], register: rng.IntN(registers)}
		op.old = last[op.register]
		if value, ok := c.call(ctx, op); ok {
			last[op.register] = value
		}
	}
}

// awaitWrites returns once clients have had many more writes acknowledged.
func (h *operationLog) awaitWrites(t *testing.T) {
	t.Helper()
	from := h.written.Load()
	eventually(t, func() error {
		if n := h.written.Load() - from; n < 30 {
			return fmt.Errorf("only %d writes have gone through", n)
		}
		return nil
	})
}

func TestHistoriesAreLinearizableWhileLeadersFail(t *testing.T) {
	t.Parallel()
	s := startEtcd(t, 3)
	for range 3 {
		s.add("--runtime", "none")
	}
	for i := range registers {
		s.replicas[0].kubectl("create", "configmap", fmt.Sprint("r", i), "--from-literal=v=0")
	}
	h := &operationLog{began: time.Now()}
	ctx, stop := context.WithCancel(t.Context())
	var clients sync.WaitGroup
	defer clients.Wait()
	defer stop()
	for i := range 2 * len(s.replicas) {
		c := h.through(s.replicas[i/2])
		clients.Go(func() { c.run(ctx, rand.New(rand.NewPCG(1, uint64(i)))) })
	}

	// depose waits for another leader to be writing, and then sends reads to the old one.
	depose := func(old replica, fault func()) {
		t.Helper()
		reader := h.through(old)
		reader.call(ctx, operation{verb: "get"}) // so that it is connected
		fault()
		began := time.Now()
		eventually(t, func() error {
			if slices.ContainsFunc(s.replicas, func(r replica) bool { return r != old && r.leads() }) {
				return nil
			}
			return errors.New("no other server leads")
		})
		t.Logf("another server led after %s", time.Since(began).Round(100*time.Millisecond))
		h.awaitWrites(t)
		for i := range 4 * registers {
			clients.Go(func() { reader.call(ctx, operation{verb: "get", register: i % registers}) })
		}
		h.awaitWrites(t)
	}
	for round := range *faultRounds {
		h.awaitWrites(t)
		killed := s.leader()
		depose(killed, killed.kill)
		killed.start()

		paused := s.leader()
		func() {
			defer func() { _ = paused.server.Process.Signal(syscall.SIGCONT) }()
			depose(paused, func() { paused.must("", paused.server.Process.Signal(syscall.SIGSTOP)) })
		}()

		cut, mend := s.leader(), func() {}
		depose(cut, func() { mend = cut.cutFrom(s.storage...) })
		mend()

		// Each member in turn, so etcd's own leader and the one in use are among them.
		for i, m := range s.storage {
			if (round+i)%2 == 0 {
				m.unplug()
				h.awaitWrites(t)
				m.plugIn()
			} else {
				s.members[i].Kill()
				h.awaitWrites(t)
				s.members[i].Start()
			}
			h.awaitWrites(t)
		}
	}
	stop()
	clients.Wait()

	unknown := 0
	for _, o := range h.operations {
		if o.Output.(outcome).unknown {
			unknown++
		}
	}
	t.Logf("%d operations, with %d acknowledged writes and %d of unknown outcome", len(h.operations), h.written.Load(), unknown)
	if result := porcupine.CheckOperationsTimeout(registerModel(), h.operations, patience); result != porcupine.Ok {
		t.Errorf("the check of the history gave %s", result)
	}
}
