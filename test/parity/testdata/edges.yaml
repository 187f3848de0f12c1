# Rules that no change to one field of the other manifests reaches.
apiVersion: v1
kind: Pod
metadata: {name: gated}
spec:
  automountServiceAccountToken: false
  terminationGracePeriodSeconds: -5
  schedulingGates: [{name: first}, {name: second}]
  containers: [{name: a, image: "Upper/Case", resources: {limits: {cpu: "1", memory: 1Gi}}}]
---
patch: {spec: {nodeSelector: {disk: ssd}, activeDeadlineSeconds: 60}}
---
patch: {spec: {affinity: {nodeAffinity: {requiredDuringSchedulingIgnoredDuringExecution: {nodeSelectorTerms: [{matchExpressions: [{key: a, operator: Exists}]}]}}}}}
---
subresource: resize
patch: {spec: {containers: [{name: a, resources: {requests: {cpu: 500m}}}]}}
---
apiVersion: v1
kind: Pod
metadata:
  name: annotated
  annotations:
    kubernetes.io/config.mirror: mirror
    seccomp.security.alpha.kubernetes.io/pod: unconfined
    scheduler.alpha.kubernetes.io/tolerations: '[{"operator":"Exists","value":"a"}]'
spec:
  nodeName: one
  securityContext: {seccompProfile: {type: RuntimeDefault}}
  containers: [{name: a, image: " a"}]
---
apiVersion: v1
kind: PodTemplate
metadata: {name: unions}
template:
  spec:
    hostIPC: true
    securityContext: {sysctls: [{name: kernel.shmmax, value: "1"}]}
    volumes: [{name: a, emptyDir: {}, hostPath: {path: /}}, {name: b, projected: {sources: [{secret: {name: a}, configMap: {name: a}}]}}]
    ephemeralContainers: [{name: c, image: a, ports: [{containerPort: 1}]}]
    initContainers: [{name: b, image: a, readinessProbe: {exec: {}}}]
    containers:
    - name: a
      image: a
      env: [{name: A, value: a, valueFrom: {fieldRef: {fieldPath: status.phase}}}]
      livenessProbe: {exec: {command: [a]}, tcpSocket: {port: 1}}
      resources: {requests: {example.com/dongle: 500m, hugepages-2Mi: 3Mi}}
      securityContext: {allowPrivilegeEscalation: false, capabilities: {add: [CAP_SYS_ADMIN]}}
---
apiVersion: v1
kind: Service
metadata: {name: families}
spec: {ipFamilies: [IPv6], ipFamilyPolicy: RequireDualStack, ports: [{port: 80}]}
---
apiVersion: v1
kind: Service
metadata: {name: 1st}
spec: {type: NodePort, ports: [{name: tcp, port: 53, nodePort: 30053}, {name: udp, port: 53, protocol: UDP, nodePort: 30053}]}
---
patch: {spec: {type: LoadBalancer, allocateLoadBalancerNodePorts: false}}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: recreate}
spec:
  strategy: {type: Recreate}
  selector: {matchLabels: {app: a}}
  template: {metadata: {labels: {app: a}}, spec: {containers: [{name: a, image: a}]}}
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: manual}
spec:
  updateStrategy: {type: OnDelete}
  selector: {matchLabels: {app: a}}
  template: {metadata: {labels: {app: a}}, spec: {hostname: a, containers: [{name: a, image: a}]}}
---
apiVersion: batch/v1
kind: Job
metadata: {name: queue}
spec: {parallelism: 3, template: {spec: {restartPolicy: Never, containers: [{name: a, image: a}]}}}
---
subresource: status
patch: {status: {startTime: "2020-01-01T00:00:00Z", failed: 2, conditions: [{type: FailureTarget, status: "True"}, {type: Failed, status: "True"}]}}
---
apiVersion: batch/v1
kind: CronJob
metadata: {name: zoned}
spec:
  schedule: TZ=UTC * * * * *
  jobTemplate: {spec: {selector: {}, template: {spec: {containers: [{name: a, image: a}]}}}}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: unbound}
spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Gi}}, dataSourceRef: {apiGroup: example.com, kind: Backup, name: a}}
---
patch: {spec: {storageClassName: later, volumeName: disk}}
---
apiVersion: v1
kind: ResourceQuota
metadata: {name: scopes}
spec: {hard: {cpu: "1", services: "1"}, scopes: [BestEffort, NotBestEffort]}
