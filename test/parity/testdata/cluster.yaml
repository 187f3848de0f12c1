apiVersion: v1
kind: Namespace
metadata: {name: shop, labels: {team: shop}}
spec: {finalizers: [example.com/archive]}
---
subresource: status
patch: {status: {phase: Active}}
---
apiVersion: v1
kind: Node
metadata: {name: one, labels: {node-role.kubernetes.io/worker: ""}}
spec:
  podCIDR: 10.1.0.0/24
  providerID: example://one
  unschedulable: true
  taints: [{key: dedicated, value: web, effect: NoSchedule}]
status: {capacity: {cpu: "2", pods: "110"}}
---
subresource: status
patch: {status: {allocatable: {cpu: 1500m}, addresses: [{type: InternalIP, address: 10.0.0.1}], conditions: [{type: Ready, status: "True"}]}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: "app:reader"}
rules: [{apiGroups: [""], resources: [pods], resourceNames: [web], verbs: [get]}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: watcher}
aggregationRule: {clusterRoleSelectors: [{matchLabels: {watch: "true"}}]}
rules: [{nonResourceURLs: [/metrics], verbs: [get]}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: readers}
roleRef: {kind: Role, name: "app:reader"}
subjects: [{kind: User, name: one}, {kind: ServiceAccount, name: robot}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: watchers}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: watcher}
subjects: [{apiGroup: rbac.authorization.k8s.io, kind: Group, name: staff}, {kind: ServiceAccount, namespace: shop, name: robot}]
---
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata: {name: high}
value: 1000
preemptionPolicy: Never
---
apiVersion: node.k8s.io/v1
kind: RuntimeClass
metadata: {name: sandbox}
handler: sandbox
overhead: {podFixed: {cpu: 100m}}
scheduling: {nodeSelector: {sandbox: "true"}, tolerations: [{key: sandbox, operator: Exists}]}
---
apiVersion: certificates.k8s.io/v1
kind: CertificateSigningRequest
metadata: {name: robot}
spec:
  signerName: example.com/signer
  expirationSeconds: 3600
  usages: [client auth]
  request: LS0tLS1CRUdJTiBDRVJUSUZJQ0FURSBSRVFVRVNULS0tLS0KTUlHUE1FTUNBUUF3RURFT01Bd0dBMVVFQXd3RmNtOWliM1F3S2pBRkJnTXJaWEFESVFDSURtRWwrVkUvSThwaApqT1JwYXJDUUx1UGpvaUJJK3c2Qkx2dEU2dEQzWGFBQU1BVUdBeXRsY0FOQkFCdGJva1U1MWVsbHQ0aXQ0WTgxCldSTTNaMTlqOGs5cERZbWdDWWZhNkpQZVJOUzFiSnQ4U2d3NjZRTzRnaHp1U25HU2NjNWxaTXdRR01nSUhFYmQKSXdJPQotLS0tLUVORCBDRVJUSUZJQ0FURSBSRVFVRVNULS0tLS0K
---
subresource: approval
patch: {status: {conditions: [{type: Approved, status: "True", reason: Known}]}}
---
apiVersion: storage.k8s.io/v1
kind: CSIDriver
metadata: {name: csi.example.com}
spec: {attachRequired: false, fsGroupPolicy: File, volumeLifecycleModes: [Ephemeral], tokenRequests: [{audience: vault, expirationSeconds: 3600}]}
---
apiVersion: storage.k8s.io/v1
kind: CSINode
metadata: {name: one}
spec: {drivers: [{name: csi.example.com, nodeID: one, topologyKeys: [zone]}]}
---
apiVersion: storage.k8s.io/v1
kind: CSIStorageCapacity
metadata: {name: west}
storageClassName: fast
capacity: 1Ti
---
apiVersion: storage.k8s.io/v1
kind: VolumeAttachment
metadata: {name: remote}
spec: {attacher: csi.example.com, nodeName: one, source: {persistentVolumeName: remote}}
---
apiVersion: storage.k8s.io/v1
kind: VolumeAttributesClass
metadata: {name: gold}
driverName: csi.example.com
parameters: {speed: high}
---
apiVersion: flowcontrol.apiserver.k8s.io/v1
kind: PriorityLevelConfiguration
metadata: {name: batch}
spec: {type: Limited, limited: {limitResponse: {type: Queue, queuing: {queues: 16}}}}
---
apiVersion: flowcontrol.apiserver.k8s.io/v1
kind: FlowSchema
metadata: {name: batch}
spec:
  priorityLevelConfiguration: {name: batch}
  distinguisherMethod: {type: ByUser}
  rules: [{subjects: [{kind: User, user: {name: robot}}], resourceRules: [{verbs: [list], apiGroups: [batch], resources: [jobs], namespaces: [shop]}]}]
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata: {name: gpu}
spec: {config: [{opaque: {driver: gpu.example.com, parameters: {shared: true}}}]}
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaim
metadata: {name: gpu}
spec: {devices: {requests: [{name: gpu, exactly: {deviceClassName: gpu, count: 2}}]}}
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: gpu}
spec: {spec: {devices: {requests: [{name: gpu, exactly: {deviceClassName: gpu, allocationMode: All}}]}}}
---
apiVersion: resource.k8s.io/v1
kind: ResourceSlice
metadata: {name: one}
spec: {driver: gpu.example.com, nodeName: one, pool: {name: one, generation: 1, resourceSliceCount: 1}, devices: [{name: first}]}
---
# These match a resource that does not exist, so no webhook is ever called.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata: {name: checks}
webhooks:
- name: check.example.com
  sideEffects: None
  admissionReviewVersions: [v1]
  timeoutSeconds: 5
  clientConfig: {url: "https://127.0.0.1:1/check"}
  rules: [{operations: [CREATE], apiGroups: [example.com], apiVersions: [v1], resources: [widgets], scope: Namespaced}]
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata: {name: edits}
webhooks:
- name: edit.example.com
  sideEffects: NoneOnDryRun
  failurePolicy: Ignore
  admissionReviewVersions: [v1beta1]
  clientConfig: {service: {namespace: shop, name: editor, path: /edit}}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: small}
spec:
  paramKind: {apiVersion: v1, kind: ConfigMap}
  matchConstraints: {resourceRules: [{operations: [CREATE], apiGroups: [example.com], apiVersions: [v1], resources: [widgets]}]}
  validations: [{expression: "true", message: too large, reason: Invalid}]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: small}
spec: {policyName: small, validationActions: [Deny], paramRef: {name: limits, parameterNotFoundAction: Allow}}
