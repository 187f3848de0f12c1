apiVersion: v1
kind: ConfigMap
metadata: {name: settings}
immutable: true
data: {mode: fast}
binaryData: {logo.png: AAEC}
---
apiVersion: v1
kind: Secret
metadata: {name: keys}
immutable: true
data: {api: c2VjcmV0}
stringData: {other: secret}
---
apiVersion: v1
kind: Secret
metadata: {name: registry}
type: kubernetes.io/dockerconfigjson
stringData: {.dockerconfigjson: '{"auths":{}}'}
---
apiVersion: v1
kind: Secret
metadata: {name: certificate}
type: kubernetes.io/tls
stringData: {tls.crt: certificate, tls.key: key}
---
apiVersion: v1
kind: Secret
metadata: {name: login}
type: kubernetes.io/basic-auth
stringData: {username: admin}
---
apiVersion: v1
kind: Secret
metadata: {name: token, annotations: {kubernetes.io/service-account.name: robot}}
type: kubernetes.io/service-account-token
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: robot}
secrets: [{name: token, namespace: elsewhere}]
imagePullSecrets: [{name: registry}]
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: data}
spec:
  accessModes: [ReadWriteOnce, ReadOnlyMany]
  storageClassName: fast
  volumeName: disk
  volumeMode: Block
  volumeAttributesClassName: gold
  selector: {matchLabels: {tier: gold}}
  dataSource: {kind: PersistentVolumeClaim, name: original}
  resources: {requests: {storage: 2Gi}}
---
subresource: status
patch: {status: {phase: Bound, accessModes: [ReadWriteOnce], capacity: {storage: 2Gi}, allocatedResources: {storage: 2Gi}, allocatedResourceStatuses: {storage: NodeResizePending}}}
---
apiVersion: v1
kind: PersistentVolume
metadata: {name: disk}
spec:
  capacity: {storage: 2Gi}
  accessModes: [ReadWriteOncePod]
  persistentVolumeReclaimPolicy: Delete
  storageClassName: fast
  claimRef: {namespace: config, name: data}
  local: {path: /mnt/disk}
  nodeAffinity: {required: {nodeSelectorTerms: [{matchExpressions: [{key: host, operator: In, values: [one]}]}]}}
---
subresource: status
patch: {status: {phase: Bound}}
---
apiVersion: v1
kind: PersistentVolume
metadata: {name: remote}
spec:
  capacity: {storage: 2Gi}
  accessModes: [ReadWriteMany]
  volumeAttributesClassName: gold
  csi: {driver: csi.example.com, volumeHandle: one, nodePublishSecretRef: {namespace: config, name: keys}}
---
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata: {name: fast}
provisioner: example.com/disks
parameters: {type: ssd}
reclaimPolicy: Retain
volumeBindingMode: WaitForFirstConsumer
allowedTopologies: [{matchLabelExpressions: [{key: zone, values: [west]}]}]
---
apiVersion: v1
kind: LimitRange
metadata: {name: bounds}
spec:
  limits:
  - {type: Container, min: {cpu: 100m}, max: {cpu: "2", memory: 1Gi}, default: {cpu: "1"}, defaultRequest: {cpu: 200m}, maxLimitRequestRatio: {cpu: "10"}}
  - {type: Pod, max: {cpu: "4"}}
  - {type: PersistentVolumeClaim, min: {storage: 1Gi}}
---
apiVersion: v1
kind: ResourceQuota
metadata: {name: budget}
spec:
  hard: {pods: "10", requests.cpu: "4", limits.memory: 8Gi, count/jobs.batch: "3"}
  scopes: [NotTerminating]
  scopeSelector: {matchExpressions: [{scopeName: PriorityClass, operator: In, values: [high]}, {scopeName: NotBestEffort, operator: Exists}]}
---
apiVersion: coordination.k8s.io/v1
kind: Lease
metadata: {name: leader}
spec: {holderIdentity: one, leaseDurationSeconds: 15, leaseTransitions: 1, renewTime: "2020-01-01T00:00:00.000000Z", strategy: OldestEmulationVersion}
---
apiVersion: v1
kind: Event
metadata: {name: web.1}
involvedObject: {kind: Pod, namespace: config, name: web}
type: Normal
reason: Started
message: Started container web
source: {component: kubelet, host: one}
count: 2
---
apiVersion: events.k8s.io/v1
kind: Event
metadata: {name: web.2}
regarding: {kind: Pod, namespace: config, name: web}
eventTime: "2020-01-01T00:00:00.000000Z"
series: {count: 2, lastObservedTime: "2020-01-01T00:01:00.000000Z"}
type: Warning
action: Scheduling
reason: FailedScheduling
note: no node fits
reportingController: example.com/scheduler
reportingInstance: one
