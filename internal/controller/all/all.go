// Package all lists the controllers of workloads, scheduling and deletion.
package all

import (
	"github.com/wherry-k8s/wherry/internal/controller"
	"github.com/wherry-k8s/wherry/internal/controller/cronjob"
	"github.com/wherry-k8s/wherry/internal/controller/daemonset"
	"github.com/wherry-k8s/wherry/internal/controller/deployment"
	"github.com/wherry-k8s/wherry/internal/controller/disruption"
	"github.com/wherry-k8s/wherry/internal/controller/endpoints"
	"github.com/wherry-k8s/wherry/internal/controller/expiry"
	"github.com/wherry-k8s/wherry/internal/controller/garbage"
	"github.com/wherry-k8s/wherry/internal/controller/job"
	"github.com/wherry-k8s/wherry/internal/controller/namespace"
	"github.com/wherry-k8s/wherry/internal/controller/nodes"
	"github.com/wherry-k8s/wherry/internal/controller/replicaset"
	"github.com/wherry-k8s/wherry/internal/controller/restart"
	"github.com/wherry-k8s/wherry/internal/controller/scheduler"
	"github.com/wherry-k8s/wherry/internal/controller/statefulset"
	"github.com/wherry-k8s/wherry/internal/controller/token"
)

// Config is what the controllers need to know of their cluster.
type Config struct {
	// RootCA is the PEM bundle with which pods verify the API server.
	RootCA []byte
	// Sign makes the tokens of service-account Secrets.
	Sign token.Signer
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
		daemonset.New(),
		statefulset.New(),
		job.New(),
		job.NewTTL(),
		cronjob.New(),
		restart.New(),
		disruption.New(),
		nodes.NewTaints(),
		nodes.NewEviction(),
		nodes.NewCollector(),
		token.New(cfg.Sign, cfg.RootCA),
		scheduler.New(),
		endpoints.NewSlices(),
		endpoints.New(),
		expiry.New(),
	}
}
