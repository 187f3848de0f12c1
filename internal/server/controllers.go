package server

import (
	corev1 "k8s.io/api/core/v1"

	"github.com/wherry-k8s/wherry/internal/controller"
	"github.com/wherry-k8s/wherry/internal/controller/aggregation"
	"github.com/wherry-k8s/wherry/internal/controller/autoscaler"
	"github.com/wherry-k8s/wherry/internal/controller/cronjob"
	"github.com/wherry-k8s/wherry/internal/controller/daemonset"
	"github.com/wherry-k8s/wherry/internal/controller/deployment"
	"github.com/wherry-k8s/wherry/internal/controller/disruption"
	"github.com/wherry-k8s/wherry/internal/controller/endpoints"
	"github.com/wherry-k8s/wherry/internal/controller/expiry"
	"github.com/wherry-k8s/wherry/internal/controller/garbage"
	"github.com/wherry-k8s/wherry/internal/controller/gateway"
	"github.com/wherry-k8s/wherry/internal/controller/ingress"
	"github.com/wherry-k8s/wherry/internal/controller/job"
	"github.com/wherry-k8s/wherry/internal/controller/loadbalancer"
	"github.com/wherry-k8s/wherry/internal/controller/namespace"
	"github.com/wherry-k8s/wherry/internal/controller/networkpolicy"
	"github.com/wherry-k8s/wherry/internal/controller/nodes"
	"github.com/wherry-k8s/wherry/internal/controller/quota"
	"github.com/wherry-k8s/wherry/internal/controller/replicaset"
	"github.com/wherry-k8s/wherry/internal/controller/requests"
	"github.com/wherry-k8s/wherry/internal/controller/restart"
	"github.com/wherry-k8s/wherry/internal/controller/scheduler"
	"github.com/wherry-k8s/wherry/internal/controller/signer"
	"github.com/wherry-k8s/wherry/internal/controller/statefulset"
	"github.com/wherry-k8s/wherry/internal/controller/token"
	"github.com/wherry-k8s/wherry/internal/controller/volume"
	"github.com/wherry-k8s/wherry/internal/server/aggregated"
	"github.com/wherry-k8s/wherry/internal/server/custom"
)

// Controllers is the list of every controller that needs no Plane. Listing them does no work, so their names can be had with nil arguments.
//
// rootCA is the PEM bundle with which pods verify the API, sign makes the
// tokens of service-account Secrets, and apiService is the Service that leads to the API.
func Controllers(rootCA []byte, sign token.Signer, apiService *corev1.Service, extensions *aggregated.Servers) []controller.Controller {
	return []controller.Controller{
		namespace.NewDefaultAccount(),
		namespace.NewRootCA(rootCA),
		namespace.New(extensions.EmptyNamespace),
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
		autoscaler.New(extensions.Get),
		disruption.New(),
		nodes.NewTaints(),
		nodes.NewEviction(),
		nodes.NewCollector(),
		token.New(sign, rootCA),
		scheduler.New(),
		endpoints.NewSlices(),
		endpoints.New(),
		expiry.New(),
		aggregation.New(),
		loadbalancer.New(),
		ingress.New(),
		networkpolicy.New(),
		gateway.New(),
		requests.New(),
		nodes.NewLiveness(),
		quota.New(),
		volume.New(),
		keepAPIService(apiService),
		custom.Controller(),
		extensions.Controller(),
	}
}

// controllers lists the rest. For their names, an empty Plane will do.
func (p *Plane) controllers() []controller.Controller {
	return []controller.Controller{
		keepAPIEndpoints(p.endpoint),
		signer.New(p.Authority),
		keepServiceCIDR(p.serviceCIDR()),
		aggregated.KeepAuthentication(p.authentication()),
	}
}
