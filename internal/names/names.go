// Package names holds every label, annotation and finalizer of Wherry's own. They
// are in users' manifests and in stored objects, so a name is never changed or reused.
package names

// Prefix starts each of them.
const Prefix = "wherry/"

// Annotations that users set.
const (
	// RollbackOnFailure, on a Deployment, has a rollout that passes its deadline undone.
	RollbackOnFailure = "wherry/rollback-on-failure"
	// RestartOnConfigChange, on a workload, has a change to its ConfigMaps or Secrets start a rollout.
	RestartOnConfigChange = "wherry/restart-on-config-change"
	// Canary, on a Deployment, has each rolling update tried on shares of the traffic, such as "10,50".
	Canary = "wherry/canary"
	// CanaryHold is the longest that each of those steps lasts, such as "5m".
	CanaryHold = "wherry/canary-hold"
	// DrainTimeout, on a pod, is how long its drain may take, such as "30s".
	DrainTimeout = "wherry/drain-timeout"
	// SleepAfter, on a pod, is how long it may go without a connection before its containers are stopped, such as "10m".
	SleepAfter = "wherry/sleep-after"
	// Compress, on an Ingress, has its text answers compressed.
	Compress = "wherry/compress"
	// AccessLog, on an Ingress, has its requests written to a file on the node.
	AccessLog = "wherry/access-log"
	// ExclusiveHost, on an Ingress, keeps other namespaces from its hosts.
	ExclusiveHost = "wherry/exclusive-host"
)

// Annotations that order a deploy. Only that command reads them.
const (
	// BeforeRollout, on a Job, has it run to completion before changed workloads roll.
	BeforeRollout = "wherry/before-rollout"
	// After, on a workload, lists those that must be ready or complete before it is applied, such as "statefulset/db".
	After = "wherry/after"
)

// Annotations for what a compose file can ask, and Kubernetes has no field for.
const (
	// AllPorts, on a Service, has its cluster IP pass on every other port too, unchanged.
	AllPorts = "wherry/all-ports"
	// Aliases, on a Service, lists further names for it in its namespace.
	Aliases = "wherry/aliases"
	// HostIP, on a Service, is an address at which each node that has it serves the ports, such as 127.0.0.1.
	HostIP = "wherry/host-ip"
	// User and StopSignal, on a pod, replace those of its images.
	User       = "wherry/user"
	StopSignal = "wherry/stop-signal"
	// SeedVolumes, on a pod, lists the volumes that are filled from the image while they are empty.
	SeedVolumes = "wherry/seed-volumes"
)

// HostOrder is admission's note, on an Ingress, of the hosts that another namespace had named before it.
const HostOrder = "wherry/host-order"

// The names of automatic HTTPS.
const (
	// TLS, on an Ingress and with the value TLSAuto, asks for certificates for its hosts.
	TLS     = "wherry/tls"
	TLSAuto = "auto"
	// CertificateDigest, on a Secret, holds the digest of the certificate that Wherry put there.
	CertificateDigest = "wherry/certificate-digest"
	// CertificateIssuer and CertificateIssued say which authority signed it, and when by the cluster's clock.
	CertificateIssuer = "wherry/certificate-issuer"
	CertificateIssued = "wherry/certificate-issued"
)

// Values by which users choose one of Wherry's parts.
const (
	// Provisioner, in a StorageClass, asks for volumes that are directories on a node.
	Provisioner = "wherry/local"
	// IngressClass is the class that needs no IngressClass object.
	IngressClass = "wherry"
	// IngressController, in an IngressClass, gives that class to the built-in ingress.
	IngressController = "wherry/ingress"
	// Edge is the value of the label k8s-app by which a NetworkPolicy selects the built-in ingress, in kube-system.
	Edge = "wherry-edge"
	// GatewayClass is the class that appears with the Gateway API's definitions.
	GatewayClass = "wherry"
	// GatewayController, in a GatewayClass, gives that class to the edge.
	GatewayController = "wherry/gateway"
)

// The controllers' notes on workloads. Those on a revision are labels or
// conditions, because `kubectl rollout undo` copies a ReplicaSet's annotations.
const (
	// TemplateDigest labels a ReplicaSet with the template that made it.
	TemplateDigest = "wherry/template-digest"
	// Completed is the condition of a ReplicaSet whose rollout once finished.
	Completed = "wherry/Completed"
	// RolledBackFrom labels a revision that was given up, with the number that it had.
	// One that is rolled out again gets a new number, which ends the mark.
	RolledBackFrom = "wherry/rolled-back-from"
	// RolledBackTo, on a Deployment, holds the digest of the template that a failure went
	// back to, for as long as that is rolling out. If it fails too, nothing further is tried.
	RolledBackTo = "wherry/rolled-back-to"
	// Trial, on a Deployment, holds how far a canary has got. CanaryCondition says that in words.
	Trial           = "wherry/trial"
	CanaryCondition = "wherry/Canary"
	// Failed is the condition of a ReplicaSet that lost its last trial.
	Failed = "wherry/Failed"
	// Splits, on an EndpointSlice, tells the nodes which of its pods are in a trial.
	Splits = "wherry/splits"
	// GatewayService labels the Service that gives a Gateway an address of its own. Nodes lead it to their edge.
	GatewayService = "wherry/gateway-service"
	// Published is the condition of a listener that says whether the nodes' addresses serve all of its routes.
	Published = "wherry/Published"
	// FailingRequests is the condition of a pod that fails many of the ingress's requests.
	FailingRequests = "wherry/FailingRequests"
	// Asleep is the condition of a pod whose containers are stopped until it is asked for.
	Asleep = "wherry/Asleep"
	// MaySleep, on an EndpointSlice, tells the edges that a connection to its pods may have to wait.
	MaySleep = "wherry/may-sleep"
	// ConfigSeen, on a workload, notes the state of the ConfigMaps and Secrets that it uses.
	// It belongs to no revision.
	ConfigSeen = "wherry/config-seen"
	// RestartedFor is the annotation of a pod template whose change starts such a rollout.
	RestartedFor = "wherry/restarted-for"
	// ScheduleEdited, on a CronJob, holds the time from which an edited schedule or time zone applies.
	ScheduleEdited = "wherry/schedule-edited"
)

// The commands' notes on workloads, which work on any cluster.
const (
	// Outcome labels a revision with how it fared.
	Outcome = "wherry/outcome"
	// ReturningTo holds the name of the revision that a rollback is on its way to.
	// Without it, running an interrupted rollback again would go forward.
	ReturningTo = "wherry/returning-to"
	// CanaryOnce asks for a canary in the present rollout alone, and Promoted names a revision
	// whose remaining steps are to be skipped. Wherry's controller removes both.
	CanaryOnce = "wherry/canary-once"
	Promoted   = "wherry/promoted"
	// Files, on the ConfigMap that records what a deploy made, names the files that it was made from.
	Files = "wherry/files"
	// TemplateHash is the label that tells the pods of `rolling-update --image` from the old ones.
	TemplateHash = "wherry/template-hash"
	// Renaming is the finalizer that keeps that command's progress while the pods change hands.
	Renaming = "wherry/renaming"
)

// The marks of the objects that `wherry kubeconfig` makes.
const (
	// Kubeconfig labels a ServiceAccount and its bindings with the kubeconfig's name.
	Kubeconfig = "wherry/kubeconfig"
	// KubeconfigTTL, on the ServiceAccount, says how long after its creation its token expires.
	KubeconfigTTL = "wherry/kubeconfig-ttl"
)

// Annotations of a Node. One that a client has registered has none of them.
const (
	// LocalNode marks a node that lives in the server's process.
	LocalNode = "wherry/local-node"
	// NodeKey holds the fingerprint of a joined node's key.
	NodeKey = "wherry/node-key"
	// VolumeRoot is the directory in which the node keeps provisioned volumes. A node without one has no storage.
	VolumeRoot = "wherry/volume-root"
	// EnforcesPolicies marks a node that enforces NetworkPolicies, which those of earlier versions do not.
	EnforcesPolicies = "wherry/enforces-network-policies"
)

// The marks of a PersistentVolume that is a directory on a node.
const (
	// VolumeNode is the annotation that names the node.
	VolumeNode = "wherry/volume-node"
	// VolumeUsed is "false" until a container has mounted the volume, and then
	// "true". The node makes a missing directory only while it is "false".
	VolumeUsed = "wherry/volume-used"
	// DirectoryFinalizer holds the PersistentVolume until the node has dealt with the directory.
	DirectoryFinalizer = "wherry/local-directory"
)

const (
	// JoinToken is the type of the Secrets that hold join tokens.
	JoinToken = "wherry/join-token"
	// AutoscalingV2 is the annotation that carries through a version 1 client what it has
	// no fields for, so that its updates lose nothing. It is never stored.
	AutoscalingV2 = "wherry/autoscaling-v2"
)
