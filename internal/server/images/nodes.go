package images

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"math/rand/v2"
	"net/http"
	"slices"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/wherry-k8s/wherry/internal/base/apistatus"
	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/names"
	"github.com/wherry-k8s/wherry/internal/nodeapi"
	"github.com/wherry-k8s/wherry/internal/objects"
	"github.com/wherry-k8s/wherry/internal/objects/lookup"
)

const (
	// stockTimeout leaves a node the time to read a pulled layer through, as it does once.
	stockTimeout   = 2 * time.Minute
	askTimeout     = 20 * time.Second
	maxAnswerBytes = 4 << 20
	maxNodesAsked  = 16 // at once
)

// machines returns the nodes that run real containers.
func (s *Service) machines() []*corev1.Node {
	simulated := func(n *corev1.Node) bool { return n.Annotations[names.VolumeRoot] == "" }
	return slices.DeleteFunc(slices.Collect(kinds.Nodes.List(s.store.Durable(), "")), simulated)
}

// reachable returns the names of those that can be asked now, in order.
func (s *Service) reachable() (nodes []string) {
	for _, n := range s.machines() {
		if objects.NodeReady(n) && s.Hub.Connected(n.Name) {
			nodes = append(nodes, n.Name)
		}
	}
	return nodes
}

// open returns a node's answer to a call.
func (s *Service) open(ctx context.Context, node string, call nodeapi.ImageCall, body io.Reader) (io.ReadCloser, error) {
	answer, err := s.Hub.Images(ctx, node, call, body)
	if status, ok := errors.AsType[*apierrors.StatusError](err); ok {
		return nil, apistatus.Errorf(status.ErrStatus.Code, "", "node %q: %v", node, err)
	}
	return answer, err
}

// ask decodes a node's answer to a call that has no body.
func (s *Service) ask(ctx context.Context, node string, call nodeapi.ImageCall, into any) error {
	answer, err := s.open(ctx, node, call, http.NoBody)
	if err != nil {
		return err
	}
	defer answer.Close()
	if err := json.NewDecoder(io.LimitReader(answer, maxAnswerBytes)).Decode(into); err != nil {
		return apistatus.Errorf(http.StatusServiceUnavailable, "", "node %q: its answer broke off: %v", node, err)
	}
	return nil
}

// askEach returns the answers of the nodes that give one in time, and the failures of the others.
func askEach[T any](ctx context.Context, s *Service, nodes []string, call nodeapi.ImageCall) (map[string]T, []error) {
	timeout := askTimeout
	if call.Do == nodeapi.TakeStock {
		timeout = stockTimeout
	}
	answers, turns := map[string]T{}, make(chan struct{}, maxNodesAsked)
	var failures []error
	var mu sync.Mutex
	var asking sync.WaitGroup
	for _, node := range nodes {
		turns <- struct{}{}
		asking.Go(func() {
			defer func() { <-turns }()
			ctx, cancel := context.WithTimeout(ctx, timeout)
			defer cancel()
			var answer T
			err := s.ask(ctx, node, call, &answer)
			mu.Lock()
			defer mu.Unlock()
			if err != nil {
				failures = append(failures, err)
			} else {
				answers[node] = answer
			}
		})
	}
	asking.Wait()
	return answers, failures
}

// stocks is what each node has of some digests.
type stocks map[string]nodeapi.Stock

func (s *Service) takeStock(ctx context.Context, digests []string) (stocks, []error) {
	return askEach[nodeapi.Stock](ctx, s, s.reachable(), nodeapi.ImageCall{Do: nodeapi.TakeStock, Digests: digests})
}

// find returns the size of a configuration or a layer, if any node can send it.
func (all stocks) find(digest string) (size int64, found bool) {
	for _, stock := range all {
		if size, found := stock.Whole[digest]; found {
			return size, true
		}
	}
	return 0, false
}

// OpenContent implements nodeapi.ImageSource. A node gets nothing of an image that another has only pulled or loaded.
func (s *Service) OpenContent(ctx context.Context, digest string) (io.ReadCloser, error) {
	for _, tag := range s.allTags() {
		if slices.ContainsFunc(tag.Images, func(i lookup.PushedImage) bool { return i.ID == digest || slices.Contains(i.Layers, digest) }) {
			return s.openAnywhere(ctx, digest)
		}
	}
	return nil, apistatus.Errorf(http.StatusNotFound, "", "no pushed image has %.12q: push the image again", digest)
}

// openAnywhere tries the nodes in a random order, so that one with a damaged copy is not always chosen.
func (s *Service) openAnywhere(ctx context.Context, digest string) (io.ReadCloser, error) {
	nodes := s.reachable()
	for _, i := range rand.Perm(len(nodes)) {
		call := nodeapi.ImageCall{Do: nodeapi.SendContent, Digests: []string{digest}}
		if content, err := s.open(ctx, nodes[i], call, http.NoBody); err == nil {
			return content, nil
		}
	}
	return nil, apistatus.Errorf(http.StatusServiceUnavailable, "",
		"no Ready node has %.12s: bring back a node that had the image, or push it again", digest)
}

// allTags returns those that are stored, and those that are about to be.
func (s *Service) allTags() (tags []*lookup.Tag) {
	s.mu.Lock()
	for tag := range s.arriving { // first, since one is stored before it leaves
		tags = append(tags, tag)
	}
	s.mu.Unlock()
	return slices.AppendSeq(tags, lookup.PushedTags(s.store.Pending()))
}
