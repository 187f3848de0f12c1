package kinds

import (
	appsv1 "k8s.io/api/apps/v1"
	autoscalingv2 "k8s.io/api/autoscaling/v2"
	batchv1 "k8s.io/api/batch/v1"
	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	networkingv1 "k8s.io/api/networking/v1"
	nodev1 "k8s.io/api/node/v1"
	policyv1 "k8s.io/api/policy/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	schedulingv1 "k8s.io/api/scheduling/v1"
	storagev1 "k8s.io/api/storage/v1"
	registrationv1 "k8s.io/kube-aggregator/pkg/apis/apiregistration/v1"

	"github.com/wherry-k8s/wherry/internal/store"
)

// Typed access to the stored kinds that the server itself reads.
const (
	ConfigMaps             store.Table[*corev1.ConfigMap]             = "configmaps"
	Endpoints              store.Table[*corev1.Endpoints]             = "endpoints"
	Events                 store.Table[*corev1.Event]                 = "events"
	LimitRanges            store.Table[*corev1.LimitRange]            = "limitranges"
	Namespaces             store.Table[*corev1.Namespace]             = "namespaces"
	Nodes                  store.Table[*corev1.Node]                  = "nodes"
	PersistentVolumeClaims store.Table[*corev1.PersistentVolumeClaim] = "persistentvolumeclaims"
	PersistentVolumes      store.Table[*corev1.PersistentVolume]      = "persistentvolumes"
	Pods                   store.Table[*corev1.Pod]                   = "pods"
	ReplicationControllers store.Table[*corev1.ReplicationController] = "replicationcontrollers"
	ResourceQuotas         store.Table[*corev1.ResourceQuota]         = "resourcequotas"
	Secrets                store.Table[*corev1.Secret]                = "secrets"
	ServiceAccounts        store.Table[*corev1.ServiceAccount]        = "serviceaccounts"
	Services               store.Table[*corev1.Service]               = "services"

	ControllerRevisions store.Table[*appsv1.ControllerRevision] = "controllerrevisions.apps"
	DaemonSets          store.Table[*appsv1.DaemonSet]          = "daemonsets.apps"
	Deployments         store.Table[*appsv1.Deployment]         = "deployments.apps"
	ReplicaSets         store.Table[*appsv1.ReplicaSet]         = "replicasets.apps"
	StatefulSets        store.Table[*appsv1.StatefulSet]        = "statefulsets.apps"
	CronJobs            store.Table[*batchv1.CronJob]           = "cronjobs.batch"
	Jobs                store.Table[*batchv1.Job]               = "jobs.batch"

	ClusterRoleBindings store.Table[*rbacv1.ClusterRoleBinding] = "clusterrolebindings.rbac.authorization.k8s.io"
	ClusterRoles        store.Table[*rbacv1.ClusterRole]        = "clusterroles.rbac.authorization.k8s.io"
	RoleBindings        store.Table[*rbacv1.RoleBinding]        = "rolebindings.rbac.authorization.k8s.io"
	Roles               store.Table[*rbacv1.Role]               = "roles.rbac.authorization.k8s.io"

	EndpointSlices       store.Table[*discoveryv1.EndpointSlice]    = "endpointslices.discovery.k8s.io"
	IngressClasses       store.Table[*networkingv1.IngressClass]    = "ingressclasses.networking.k8s.io"
	Ingresses            store.Table[*networkingv1.Ingress]         = "ingresses.networking.k8s.io"
	Leases               store.Table[*coordinationv1.Lease]         = "leases.coordination.k8s.io"
	NetworkPolicies      store.Table[*networkingv1.NetworkPolicy]   = "networkpolicies.networking.k8s.io"
	PodDisruptionBudgets store.Table[*policyv1.PodDisruptionBudget] = "poddisruptionbudgets.policy"
	PriorityClasses      store.Table[*schedulingv1.PriorityClass]   = "priorityclasses.scheduling.k8s.io"
	RuntimeClasses       store.Table[*nodev1.RuntimeClass]          = "runtimeclasses.node.k8s.io"
	StorageClasses       store.Table[*storagev1.StorageClass]       = "storageclasses.storage.k8s.io"

	HorizontalPodAutoscalers store.Table[*autoscalingv2.HorizontalPodAutoscaler] = "horizontalpodautoscalers.autoscaling"
	APIServices              store.Table[*registrationv1.APIService]             = "apiservices.apiregistration.k8s.io"

	// ClusterSecrets holds the cluster's own keys. No route serves it.
	ClusterSecrets store.Table[*corev1.Secret] = "secrets.wherry"
	// PushedImages holds what each pushed name stands for. No route serves it.
	PushedImages store.Table[*corev1.ConfigMap] = "images.wherry"
	// PolicyShares holds, in a joined node's mirror alone, that node's share of the NetworkPolicies.
	PolicyShares store.Table[*corev1.ConfigMap] = "policies.wherry"
)
