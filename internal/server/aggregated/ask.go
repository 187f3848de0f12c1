package aggregated

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"sync"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apiserver/pkg/authentication/user"

	"github.com/wherry-k8s/wherry/internal/kinds/check"
	"github.com/wherry-k8s/wherry/internal/kinds/openapi"
)

const (
	// patience is how long the server waits for the answer to a request of its own.
	patience       = 5 * time.Second
	maxAnswerBytes = 8 << 20
)

// aggregator is who asks for the server itself. Extension servers let system:masters in without asking the API.
func aggregator() user.Info {
	return &user.DefaultInfo{Name: "system:kube-aggregator", Groups: []string{user.SystemPrivilegedGroup}}
}

// statusError is an answer other than success.
type statusError struct {
	code    int
	message string
}

func (e statusError) Error() string {
	return strings.TrimSuffix(fmt.Sprintf("the extension server answered %d %s: %s", e.code, http.StatusText(e.code), e.message), ": ")
}

// ask makes a request of the server's own, and returns the body of its answer.
func (b *backend) ask(ctx context.Context, as user.Info, method, target string) ([]byte, error) {
	ctx, cancel := context.WithTimeout(context.WithValue(ctx, callerKey{}, as), patience)
	defer cancel()
	req, err := http.NewRequestWithContext(ctx, method, "/"+target, nil)
	if err != nil {
		return nil, err
	}
	req.Header.Set("Accept", "application/json")
	var body []byte
	answer, err := b.RoundTrip(req)
	if err == nil {
		defer func() { _ = answer.Body.Close() }()
		body, err = io.ReadAll(io.LimitReader(answer.Body, maxAnswerBytes+1))
	}
	switch {
	case errors.Is(err, context.DeadlineExceeded):
		return nil, fmt.Errorf("no answer came within %s", patience)
	case err != nil:
		return nil, err
	case len(body) > maxAnswerBytes:
		return nil, fmt.Errorf("the answer is over %d bytes", maxAnswerBytes)
	case answer.StatusCode/100 != 2:
		var status metav1.Status
		_ = json.Unmarshal(body, &status) // Any other body is not shown.
		return nil, statusError{answer.StatusCode, check.Shorten(status.Message, 500)}
	}
	return body, nil
}

// Get reads a path, which may have a query, below the group version of the named APIService.
func (s *Servers) Get(ctx context.Context, as user.Info, apiService, path string) ([]byte, error) {
	b, err := s.backend(apiService)
	if err != nil {
		return nil, err
	}
	return b.ask(ctx, as, http.MethodGet, b.path()+"/"+path)
}

// offer is what an extension server has said of itself.
type offer struct {
	resources []metav1.APIResource
	hasV3     bool
	v2        *openapi.Foreign
	// v2Sum is that of the document that v2 was read from, which is slow to do again.
	v2Sum [sha256.Size]byte
}

func (b *backend) discover(ctx context.Context) ([]metav1.APIResource, error) {
	body, err := b.ask(ctx, aggregator(), http.MethodGet, b.path())
	if err != nil {
		return nil, err
	}
	var list metav1.APIResourceList
	if err := json.Unmarshal(body, &list); err != nil {
		return nil, fmt.Errorf("the answer is no APIResourceList: %w", err)
	}
	return list.APIResources, nil
}

// refresh asks the server what it offers, and publishes that. It is available without OpenAPI documents.
func (b *backend) refresh(ctx context.Context) error {
	resources, err := b.discover(ctx)
	if err != nil {
		b.transport.CloseIdleConnections() // The next check starts afresh.
		return err
	}
	var next offer
	b.mu.Lock()
	if b.offer != nil {
		next = *b.offer
	}
	b.mu.Unlock()
	next.resources = resources

	var asking sync.WaitGroup
	asking.Go(func() {
		var index struct{ Paths map[string]json.RawMessage }
		if body, err := b.ask(ctx, aggregator(), http.MethodGet, "openapi/v3"); err == nil && json.Unmarshal(body, &index) == nil {
			next.hasV3 = index.Paths[b.path()] != nil
		}
	})
	if body, err := b.ask(ctx, aggregator(), http.MethodGet, "openapi/v2"); err == nil && sha256.Sum256(body) != next.v2Sum {
		next.v2Sum = sha256.Sum256(body)
		if next.v2, err = openapi.ReadForeign(body, b.path()); err != nil {
			b.cfg.Log.Warn("an extension server's OpenAPI 2 document is left out", "apiservice", b.service.Name,
				"error", check.Shorten(err.Error(), 500))
		}
	}
	asking.Wait()

	b.mu.Lock()
	defer b.mu.Unlock()
	b.offer = &next
	b.publishLocked()
	return nil
}

// EmptyNamespace has the servers of the named APIServices delete what they hold in a namespace, all at once.
// It gives up on them after patience.
func (s *Servers) EmptyNamespace(ctx context.Context, namespace string, apiServices []string) {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	var emptying sync.WaitGroup
	for _, name := range apiServices {
		emptying.Go(func() {
			b, err := s.backend(name)
			if err == nil {
				err = b.empty(ctx, namespace)
			}
			if err != nil {
				s.cfg.Log.Warn("an extension server may keep objects of a deleted namespace",
					"apiservice", name, "namespace", namespace, "error", err)
			}
		})
	}
	emptying.Wait()
}

func (b *backend) empty(ctx context.Context, namespace string) error {
	resources, err := b.discover(ctx)
	for _, r := range resources {
		collection := b.path() + "/namespaces/" + namespace + "/" + r.Name
		switch {
		case !r.Namespaced || strings.Contains(r.Name, "/"):
		case slices.Contains(r.Verbs, "deletecollection"):
			err = errors.Join(err, b.delete(ctx, collection))
		case slices.Contains(r.Verbs, "delete") && slices.Contains(r.Verbs, "list"):
			err = errors.Join(err, b.deleteEach(ctx, collection))
		}
	}
	return err
}

func (b *backend) deleteEach(ctx context.Context, collection string) error {
	var list metav1.PartialObjectMetadataList
	body, err := b.ask(ctx, aggregator(), http.MethodGet, collection)
	if err == nil {
		err = json.Unmarshal(body, &list)
	}
	for i := 0; i < len(list.Items) && err == nil; i++ {
		err = b.delete(ctx, collection+"/"+url.PathEscape(list.Items[i].Name))
	}
	return err
}

func (b *backend) delete(ctx context.Context, target string) error {
	_, err := b.ask(ctx, aggregator(), http.MethodDelete, target)
	if status, _ := errors.AsType[statusError](err); status.code == http.StatusNotFound {
		return nil
	}
	return err
}
