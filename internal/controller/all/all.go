// Package all lists the controllers of workloads, scheduling and deletion.
package all

import (
	"github.com/wherry-k8s/wherry/internal/controller"
	"github.com/wherry-k8s/wherry/internal/controller/deployment"
	"github.com/wherry-k8s/wherry/internal/controller/endpoints"
	"github.com/wherry-k8s/wherry/internal/controller/expiry"
	"github.com/wherry-k8s/wherry/internal/controller/garbage"
	"github.com/wherry-k8s/wherry/internal/controller/namespace"
	"github.com/wherry-k8s/wherry/internal/controller/replicaset"
	"github.com/wherry-k8s/wherry/internal/controller/scheduler"
)

// Config is what the controllers need to know of their cluster.
type Config struct {
	// RootCA is the PEM bundle with which pods verify the API server.
	RootCA []byte
}

// Controllers returns every controller. Listing them does no work.
func Controllers(cfg Config) []controller.Controller {
	return []controller.Controller{
		namespace.NewDefaultAccount(),
		namespace.NewRootCA(cfg.RootCA),
		namespace.New(),
		garbage.New(),
		deployment.New(),
		replicaset.New(),
		replicaset.NewReplication(),
		scheduler.New(),
		endpoints.NewSlices(),
		endpoints.New(),
		expiry.New(),
	}
}
