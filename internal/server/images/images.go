// Package images serves the images that are pushed to a cluster.
//
// The store has only what each name stands for, as a lookup.Tag, which every node reads. The layers
// are in the nodes' image stores, and the server passes them on: from a client to one node, and from
// any node that has them to one that needs them. So it works alike whether the server has a node, has
// none or is one of several. Whoever receives a layer checks it, and no node has to trust another.
package images

import (
	"net/http"
	"sync"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/wherry-k8s/wherry/internal/api"
	"github.com/wherry-k8s/wherry/internal/base/apistatus"
	"github.com/wherry-k8s/wherry/internal/base/clock"
	"github.com/wherry-k8s/wherry/internal/base/imageapi"
	"github.com/wherry-k8s/wherry/internal/objects/lookup"
	"github.com/wherry-k8s/wherry/internal/server/hub"
	"github.com/wherry-k8s/wherry/internal/store"
)

// maxLongRequests bounds the requests that may take any time, which the API does not count.
const maxLongRequests = 8

// Service has no goroutines: it works within the requests that it serves.
type Service struct {
	// Hub is set before any use. It is made second, since its nodes use the Service.
	Hub *hub.Hub

	store *store.Store
	clock *clock.Clock
	long  chan struct{}

	// editing is held to change the tags, and to tell the nodes what they may drop.
	editing sync.Mutex

	mu sync.Mutex
	// arriving has the pushes that nodes are installing, and that the store does not have yet.
	arriving map[*lookup.Tag]bool
}

// New returns the service of a store.
func New(s *store.Store, c *clock.Clock) *Service {
	return &Service{store: s, clock: c, long: make(chan struct{}, maxLongRequests), arriving: map[*lookup.Tag]bool{}}
}

// Routes returns the routes of package imageapi.
func (s *Service) Routes() map[string]api.Route {
	return map[string]api.Route{
		"GET " + imageapi.PlatformsPath: short(s.servePlatforms),
		"POST " + imageapi.PlanPath:     s.lasting(toPush, s.servePlan),
		"PUT " + imageapi.UploadPath:    short(toPush, s.serveUpload),
		"POST " + imageapi.UnpackPath:   s.lasting(toPush, s.serveUnpack),
		"POST " + imageapi.CommitPath:   s.lasting(toPush, s.serveCommit),

		"GET " + imageapi.Path:         short(right("list"), s.serveList),
		"DELETE " + imageapi.Path:      s.lasting(rightToName("delete"), s.serveRemove),
		"POST " + imageapi.PrunePath:   s.lasting(right("deletecollection"), s.servePrune),
		"GET " + imageapi.ContentsPath: s.lasting(rightToName("get"), s.serveContents),
		"GET " + imageapi.LayerPath:    s.lasting(rightToName("get"), s.serveLayer),
	}
}

type step = func(*api.Call) error

// short makes a route that is held to the API's limits on bodies, time and requests in flight.
func short(steps ...step) api.Route {
	return api.Route{Serve: func(c *api.Call) error {
		c.Writer.Header().Set(imageapi.Header, "1")
		for _, step := range steps {
			if err := step(c); err != nil {
				return err
			}
		}
		return nil
	}}
}

// lasting makes a route that may take any time.
func (s *Service) lasting(authorize, serve step) api.Route {
	route := short(authorize, func(c *api.Call) error {
		select {
		case s.long <- struct{}{}:
			defer func() { <-s.long }()
			return serve(c)
		default:
			return apierrors.NewTooManyRequests("the server is busy with other images", 1)
		}
	})
	route.Streams = true
	return route
}

func resource() schema.GroupResource {
	return schema.GroupResource{Group: imageapi.Group, Resource: imageapi.Resource}
}

func right(verb string) step {
	return func(c *api.Call) error { return c.AuthorizeAs(verb, resource(), "") }
}

// rightToName asks for the right to the call's repository. A digest or an ID takes the right to all.
func rightToName(verb string) step {
	return func(c *api.Call) error {
		if name := nameIn(c); name != "" && !imageapi.IsID(c.Query().Get("name")) {
			return c.AuthorizeAs(verb, resource(), imageapi.Repository(name))
		}
		return right(verb)(c)
	}
}

func toPush(c *api.Call) error {
	name, err := imageapi.FullName(c.Query().Get("name"))
	if err != nil {
		return apierrors.NewBadRequest(err.Error())
	}
	if err := c.AuthorizeAs("create", resource(), imageapi.Repository(name)); err != nil {
		return apistatus.Errorf(http.StatusForbidden, "", "%v. An image's name is shared by all namespaces, "+
			"so pushing takes a right of its own: `wherry kubeconfig NAME --role %s` gives it", err, imageapi.PusherRole)
	}
	return nil
}

// nameIn returns the call's name in full, or "" if that is no name by tag.
func nameIn(c *api.Call) string {
	name, _ := imageapi.FullName(c.Query().Get("name"))
	return name
}
