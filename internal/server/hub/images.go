package hub

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/wherry-k8s/wherry/internal/api"
	"github.com/wherry-k8s/wherry/internal/auth/nodeauth"
	"github.com/wherry-k8s/wherry/internal/base/apistatus"
	"github.com/wherry-k8s/wherry/internal/nodeapi"
)

// Images is nodeapi.Agent.Images for any node. A joined node's answer may take any time, for as long as its link lasts.
func (h *Hub) Images(ctx context.Context, node string, call nodeapi.ImageCall, body io.Reader) (io.ReadCloser, error) {
	if h.isLocal(node) {
		return h.Local().Images(ctx, call, body)
	}
	h.mu.Lock()
	l := h.links[node]
	h.mu.Unlock()
	if l == nil {
		return nil, apierrors.NewServiceUnavailable(errUnlinked.Error())
	}
	ctx, cancel := context.WithCancel(ctx)
	go func() {
		defer cancel()
		select {
		case <-l.ended:
		case <-ctx.Done():
		}
	}()
	answer, err := h.postImageCall(ctx, node, call, body)
	if err != nil {
		cancel()
		return nil, err
	}
	return cancelling{answer, cancel}, nil
}

type cancelling struct {
	io.ReadCloser
	cancel context.CancelFunc
}

func (c cancelling) Close() error {
	defer c.cancel()
	return c.ReadCloser.Close()
}

func (h *Hub) postImageCall(ctx context.Context, node string, call nodeapi.ImageCall, body io.Reader) (io.ReadCloser, error) {
	var line bytes.Buffer
	if err := json.NewEncoder(&line).Encode(call); err != nil {
		return nil, err
	}
	req, err := http.NewRequestWithContext(ctx, http.MethodPost, "http://"+node+nodeapi.ImagesPath, io.MultiReader(&line, body))
	if err != nil {
		return nil, err
	}
	resp, err := h.transport(ctx, node).RoundTrip(req)
	if err != nil {
		return nil, apierrors.NewServiceUnavailable(fmt.Sprintf("it cannot be reached: %v", err))
	}
	if resp.StatusCode == http.StatusOK {
		return resp.Body, nil
	}
	defer resp.Body.Close()
	var status metav1.Status
	if json.NewDecoder(io.LimitReader(resp.Body, maxBodyBytes)).Decode(&status) != nil || status.Code < http.StatusBadRequest {
		status = metav1.Status{Code: http.StatusNotImplemented, Message: "its version of Wherry takes no pushed images: upgrade it"}
	}
	return nil, apistatus.Errorf(status.Code, "", "%s", status.Message)
}

func (h *Hub) serveContent(c *api.Call, _ nodeauth.Identity) error {
	content, err := h.cfg.Images.OpenContent(c.Context(), c.Query().Get("digest"))
	if err != nil {
		return err
	}
	defer content.Close()
	return c.SendStream(content)
}

func (h *Hub) servePrune(c *api.Call, id nodeauth.Identity) error {
	return h.cfg.Images.PruneImages(c.Context(), id.Name)
}

func (l localLink) OpenContent(ctx context.Context, digest string) (io.ReadCloser, error) {
	return l.cfg.Images.OpenContent(ctx, digest)
}

func (l localLink) PruneImages(ctx context.Context, node string) error {
	return l.cfg.Images.PruneImages(ctx, node)
}
