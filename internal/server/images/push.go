package images

import (
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apiserver/pkg/authentication/user"

	"github.com/wherry-k8s/wherry/internal/api"
	"github.com/wherry-k8s/wherry/internal/base/apistatus"
	"github.com/wherry-k8s/wherry/internal/base/imageapi"
	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/nodeapi"
	"github.com/wherry-k8s/wherry/internal/objects/lookup"
)

// maxUploadBytes is the API's limit on a body, which it can check itself only if the length is declared.
const maxUploadBytes = 3 << 20

func (s *Service) servePlatforms(c *api.Call) error {
	if !slices.Contains(c.User.GetGroups(), user.AllAuthenticated) {
		return apierrors.NewUnauthorized("Unauthorized")
	}
	nodes := s.machines()
	if len(nodes) == 0 {
		nodes = slices.Collect(kinds.Nodes.List(s.store.Durable(), ""))
	}
	counts := map[string]int{}
	for _, n := range nodes {
		counts[n.Status.NodeInfo.Architecture]++
	}
	delete(counts, "")
	commonest := func(a, b string) int { return cmp.Or(counts[b]-counts[a], cmp.Compare(a, b)) }
	return c.SendJSON(slices.SortedFunc(maps.Keys(counts), commonest))
}

func readConfig(c *api.Call) ([]byte, imageapi.Config, error) {
	raw, err := c.ReadSmallBody(imageapi.MaxConfigBytes)
	if errors.As(err, new(*http.MaxBytesError)) {
		return nil, imageapi.Config{}, apierrors.NewRequestEntityTooLargeError("an image's configuration may have 1 MiB")
	} else if err != nil {
		return nil, imageapi.Config{}, apierrors.NewTimeoutError(err.Error(), 1)
	}
	config, err := imageapi.ParseConfig(raw)
	if err != nil {
		return nil, config, apierrors.NewBadRequest(err.Error())
	}
	return raw, config, nil
}

// runsOn reports whether a node of an architecture can run an image.
func runsOn(config imageapi.Config, architecture string) bool {
	narrow := map[string]string{"amd64": "386", "arm64": "arm"}[architecture]
	return (config.OS == "" || config.OS == "linux") && slices.Contains([]string{"", architecture, narrow}, config.Architecture)
}

// sortNodes returns the real nodes that can run an image, and those that cannot. It fails if none can.
func (s *Service) sortNodes(config imageapi.Config) (fit, unfit []string, err error) {
	var other string
	for _, n := range s.machines() {
		if runsOn(config, n.Status.NodeInfo.Architecture) {
			fit = append(fit, n.Name)
		} else {
			unfit, other = append(unfit, n.Name), n.Status.NodeInfo.Architecture
		}
	}
	if fit == nil && unfit != nil {
		err = apistatus.Errorf(http.StatusUnprocessableEntity, "",
			"the image is for %.40q, and the nodes are linux/%s: build it with --platform linux/%[2]s",
			config.OS+"/"+config.Architecture, other)
	}
	return fit, unfit, err
}

func (s *Service) servePlan(c *api.Call) error {
	_, config, err := readConfig(c)
	if err != nil {
		return err
	}
	fit, _, err := s.sortNodes(config)
	if err != nil {
		return err
	}
	if fit == nil {
		return c.SendJSON(imageapi.Plan{})
	}
	all, failures := s.takeStock(c.Context(), config.Layers)
	fit = slices.DeleteFunc(fit, func(node string) bool { _, answered := all[node]; return !answered })
	if len(fit) == 0 {
		return cmp.Or(append(failures, apierrors.NewServiceUnavailable("no node that could keep the image is Ready"))...)
	}
	// The node that has the most of the image gets the rest, so a push that is resumed finds its way back.
	held := func(node string) (size int64) {
		for _, digest := range config.Layers {
			size += all[node].Whole[digest] + all[node].Begun[digest]
		}
		return size
	}
	plan := imageapi.Plan{Node: slices.MaxFunc(fit, func(a, b string) int { return cmp.Compare(held(a), held(b)) })}
	for i, digest := range config.Layers {
		if _, found := all.find(digest); !found && slices.Index(config.Layers, digest) == i {
			plan.Missing = append(plan.Missing, imageapi.Layer{Digest: digest, Size: all[plan.Node].Begun[digest]})
		}
	}
	return c.SendJSON(plan)
}

func (s *Service) serveUpload(c *api.Call) error {
	offset, err := strconv.ParseInt(c.Query().Get("offset"), 10, 64)
	if err != nil {
		return apierrors.NewBadRequest("the offset is not a number")
	}
	call := nodeapi.ImageCall{Do: nodeapi.UploadLayer, Digests: []string{c.Query().Get("layer")}, Offset: offset}
	body := &notingReader{Reader: http.MaxBytesReader(c.Writer, c.Request.Body, maxUploadBytes)}
	answer, err := s.open(c.Context(), c.Query().Get("node"), call, body)
	switch {
	case err == nil:
		return answer.Close()
	case body.stalled.Load():
		return apierrors.NewTimeoutError("a piece of the layer did not arrive in time", 1)
	}
	return s.makeRoom(c, err)
}

func (s *Service) serveUnpack(c *api.Call) error {
	call := nodeapi.ImageCall{Do: nodeapi.UnpackLayer, Digests: []string{c.Query().Get("layer")}}
	return s.makeRoom(c, s.ask(c.Context(), c.Query().Get("node"), call, new(any)))
}

// makeRoom answers a full disk with a prune. If that removes anything, the client is to try again.
func (s *Service) makeRoom(c *api.Call, err error) error {
	if status, ok := errors.AsType[*apierrors.StatusError](err); !ok || status.ErrStatus.Code != http.StatusInsufficientStorage {
		return err
	}
	if removed, _ := s.prune(c.Context(), pruneGrace, c.Query().Get("node")); len(removed) > 0 {
		return apistatus.Errorf(http.StatusServiceUnavailable, "", "%v; unused images have now been removed", err)
	}
	return apistatus.Errorf(http.StatusInsufficientStorage, "", "%v: free some, as with `wherry image prune`", err)
}

func (s *Service) serveCommit(c *api.Call) error {
	raw, config, err := readConfig(c)
	if err != nil {
		return err
	}
	fit, unfit, err := s.sortNodes(config)
	if err != nil {
		return err
	}
	image := lookup.PushedImage{ID: fmt.Sprintf("%x", sha256.Sum256(raw)), Layers: config.Layers, Pushed: s.clock.Now()}
	defer s.announce(&lookup.Tag{Name: nameIn(c), Images: []lookup.PushedImage{image}})()

	var commit imageapi.Commit
	if fit != nil {
		node, install := c.Query().Get("node"), nodeapi.ImageCall{Do: nodeapi.InstallImage, Name: nameIn(c), Config: raw}
		if err := s.ask(c.Context(), node, install, &image.Size); err != nil {
			return s.makeRoom(c, err)
		}
		if err := s.installCopy(c.Context(), slices.DeleteFunc(fit, func(n string) bool { return n == node }), install); err != nil {
			commit.Warnings = append(commit.Warnings, fmt.Sprintf("only node %q has the image so far: %v", node, err))
		}
	}
	if unfit != nil {
		commit.Warnings = append(commit.Warnings, fmt.Sprintf(
			"the image is for linux/%s, and cannot run on %s: give its pods a nodeSelector",
			config.Architecture, strings.Join(unfit, ", ")))
	}
	if old := lookup.PushedTag(s.store.Durable(), nameIn(c)); old == nil || old.Images[0].ID != image.ID {
		commit.Pods = podsRunning(s.store.Durable(), nameIn(c))
	}
	if commit.Kept, err = s.setTag(c.Context(), nameIn(c), image); err != nil {
		return err
	}
	return c.SendJSON(commit)
}

// announce lets nodes fetch the layers of a push, and keeps a prune from taking them.
func (s *Service) announce(tag *lookup.Tag) (withdraw func()) {
	s.editing.Lock() // A prune that did not know of it ends first.
	defer s.editing.Unlock()
	s.mu.Lock()
	defer s.mu.Unlock()
	s.arriving[tag] = true
	return func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		delete(s.arriving, tag)
	}
}

// installCopy gives an image to one of some other nodes, if there are any, so that it outlasts the loss of one.
func (s *Service) installCopy(ctx context.Context, others []string, install nodeapi.ImageCall) error {
	if len(others) == 0 {
		return nil
	}
	err := errors.New("no other node is Ready")
	for _, node := range s.reachable() {
		if slices.Contains(others, node) {
			if err = s.ask(ctx, node, install, new(any)); err == nil {
				break
			}
		}
	}
	return err
}

// notingReader notes whether a body has run out of time, which a node cannot tell from a damaged one.
type notingReader struct {
	io.Reader
	stalled atomic.Bool
}

func (r *notingReader) Read(p []byte) (int, error) {
	n, err := r.Reader.Read(p)
	if errors.Is(err, os.ErrDeadlineExceeded) {
		r.stalled.Store(true)
	}
	return n, err
}
