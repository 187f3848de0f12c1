apiVersion: apps/v1
kind: Deployment
metadata: {name: web, annotations: {note: first}}
spec:
  replicas: 3
  minReadySeconds: 5
  revisionHistoryLimit: 2
  progressDeadlineSeconds: 60
  strategy: {type: RollingUpdate, rollingUpdate: {maxSurge: 0, maxUnavailable: 50%}}
  selector: {matchLabels: {app: web}}
  template:
    metadata: {labels: {app: web}, annotations: {note: first}}
    spec: {serviceAccount: default, containers: [{name: web, image: web, resources: {limits: {cpu: "0.0001"}}}]}
---
subresource: status
patch: {status: {observedGeneration: 1, replicas: 3, updatedReplicas: 3, readyReplicas: 2, availableReplicas: 2, unavailableReplicas: 1, collisionCount: 1}}
---
subresource: scale
patch: {spec: {replicas: 5}}
---
apiVersion: apps/v1
kind: ReplicaSet
metadata: {name: web}
spec:
  selector: {matchExpressions: [{key: app, operator: In, values: [web]}]}
  template: {metadata: {labels: {app: web}}, spec: {restartPolicy: Always, containers: [{name: web, image: "web:1"}]}}
---
subresource: status
patch: {status: {replicas: 2, fullyLabeledReplicas: 2, readyReplicas: 1, availableReplicas: 1, terminatingReplicas: 1}}
---
apiVersion: v1
kind: ReplicationController
metadata: {name: web}
spec:
  minReadySeconds: 1
  template: {metadata: {labels: {app: web}}, spec: {containers: [{name: web, image: "web:1"}]}}
---
subresource: status
patch: {status: {replicas: 2, fullyLabeledReplicas: 2, readyReplicas: 1, availableReplicas: 1}}
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: agent}
spec:
  updateStrategy: {type: RollingUpdate, rollingUpdate: {maxSurge: 10%, maxUnavailable: 0}}
  selector: {matchLabels: {app: agent}}
  template:
    metadata: {labels: {app: agent}}
    spec: {hostNetwork: true, nodeSelector: {disk: ssd}, containers: [{name: agent, image: "agent:1", ports: [{containerPort: 9100}]}]}
---
subresource: status
patch: {status: {currentNumberScheduled: 1, desiredNumberScheduled: 2, numberReady: 1, numberMisscheduled: 0, numberAvailable: 1}}
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: db}
spec:
  serviceName: db
  podManagementPolicy: Parallel
  ordinals: {start: 1}
  persistentVolumeClaimRetentionPolicy: {whenScaled: Delete}
  updateStrategy: {type: RollingUpdate, rollingUpdate: {partition: 1}}
  selector: {matchLabels: {app: db}}
  template:
    metadata: {labels: {app: db}}
    spec: {containers: [{name: db, image: "db:1", volumeMounts: [{name: data, mountPath: /data}]}]}
  volumeClaimTemplates: [{metadata: {name: data}, spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Gi}}}}]
---
subresource: status
patch: {status: {replicas: 1, readyReplicas: 1, currentReplicas: 1, updatedReplicas: 1, availableReplicas: 1}}
---
apiVersion: apps/v1
kind: ControllerRevision
metadata:
  name: db-1
  ownerReferences: [{apiVersion: apps/v1, kind: StatefulSet, name: db, uid: "1234", controller: true}]
revision: 1
data: {spec: {replicas: 1}}
---
apiVersion: batch/v1
kind: Job
metadata: {name: once}
spec:
  activeDeadlineSeconds: 60
  ttlSecondsAfterFinished: 60
  template: {metadata: {labels: {app: once}}, spec: {restartPolicy: OnFailure, containers: [{name: work, image: "work:1"}]}}
---
subresource: status
patch: {status: {startTime: "2020-01-01T00:00:00Z", active: 1, ready: 1, failed: 1, uncountedTerminatedPods: {failed: ["1234"]}}}
---
subresource: status
patch:
  status:
    active: 0
    ready: 0
    succeeded: 1
    uncountedTerminatedPods: null
    completionTime: "2020-01-01T00:05:00Z"
    conditions: [{type: SuccessCriteriaMet, status: "True"}, {type: Complete, status: "True"}]
---
apiVersion: batch/v1
kind: Job
metadata: {name: indexed}
spec:
  completionMode: Indexed
  completions: 8
  parallelism: 2
  suspend: true
  backoffLimitPerIndex: 1
  maxFailedIndexes: 2
  managedBy: example.com/queue
  podReplacementPolicy: Failed
  manualSelector: true
  selector: {matchLabels: {app: indexed}}
  successPolicy: {rules: [{succeededIndexes: "0,2-4", succeededCount: 2}]}
  podFailurePolicy:
    rules:
    - {action: FailIndex, onExitCodes: {containerName: work, operator: In, values: [1, 42]}}
    - {action: Ignore, onPodConditions: [{type: DisruptionTarget}]}
  template: {metadata: {labels: {app: indexed}}, spec: {restartPolicy: Never, nodeSelector: {disk: ssd}, containers: [{name: work, image: "work:1"}]}}
---
subresource: status
patch: {status: {completedIndexes: "0-2", failedIndexes: "5"}}
---
apiVersion: batch/v1
kind: CronJob
metadata: {name: nightly}
spec:
  schedule: 0 3 * * *
  timeZone: Etc/UTC
  concurrencyPolicy: Forbid
  startingDeadlineSeconds: 60
  jobTemplate: {spec: {backoffLimit: 1, manualSelector: false, template: {spec: {restartPolicy: Never, containers: [{name: work, image: "work:1"}]}}}}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: web}
spec: {minAvailable: 50%, unhealthyPodEvictionPolicy: AlwaysAllow, selector: {matchLabels: {app: web}}}
---
subresource: status
patch: {status: {disruptionsAllowed: 1, currentHealthy: 3, desiredHealthy: 2, expectedPods: 3}}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {name: web}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: web}
  minReplicas: 2
  maxReplicas: 5
  metrics:
  - {type: Resource, resource: {name: cpu, target: {type: Utilization, averageUtilization: 70}}}
  - {type: External, external: {metric: {name: queue}, target: {type: AverageValue, averageValue: "30"}}}
  - {type: Pods, pods: {metric: {name: requests}, target: {type: AverageValue, averageValue: 1k}}}
  behavior: {scaleDown: {stabilizationWindowSeconds: 60, policies: [{type: Pods, value: 1, periodSeconds: 60}]}}
---
apiVersion: autoscaling/v1
kind: HorizontalPodAutoscaler
metadata: {name: db}
spec: {scaleTargetRef: {apiVersion: apps/v1, kind: StatefulSet, name: db}, maxReplicas: 3, targetCPUUtilizationPercentage: 60}
