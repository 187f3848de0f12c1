apiVersion: v1
kind: Pod
metadata:
  name: plain
  labels: {app: web, example.com/tier: front}
  annotations: {controller.kubernetes.io/pod-deletion-cost: "5"}
  finalizers: [example.com/hold]
  ownerReferences: [{apiVersion: apps/v1, kind: ReplicaSet, name: web, uid: "1234", controller: true}]
spec:
  activeDeadlineSeconds: 600
  terminationGracePeriodSeconds: 20
  restartPolicy: OnFailure
  nodeName: one
  readinessGates: [{conditionType: example.com/warm}]
  imagePullSecrets: [{name: registry}]
  containers:
  - name: web
    image: registry.example.com:5000/team/web
    ports: [{name: http, containerPort: 80, hostPort: 8080, hostIP: 10.0.0.1, protocol: TCP}]
    terminationMessagePolicy: FallbackToLogsOnError
    resources: {requests: {cpu: 100m}, limits: {cpu: "1", memory: 64Mi}}
    resizePolicy: [{resourceName: memory, restartPolicy: RestartContainer}]
---
subresource: resize
patch: {spec: {containers: [{name: web, resources: {requests: {cpu: 200m}, limits: {cpu: "2"}}}]}}
---
subresource: ephemeralcontainers
patch: {spec: {ephemeralContainers: [{name: debug, image: "shell:1", targetContainerName: web}]}}
---
subresource: status
patch:
  status:
    phase: Running
    podIP: 10.1.0.5
    hostIP: 10.0.0.1
    hostIPs: [{ip: 10.0.0.1}]
    conditions: [{type: Ready, status: "True"}, {type: example.com/warm, status: "True"}]
    containerStatuses:
    - {name: web, image: web, imageID: "", ready: false, restartCount: 2, state: {terminated: {exitCode: 0, reason: Completed}}}
---
apiVersion: v1
kind: Pod
metadata: {name: probes}
spec:
  automountServiceAccountToken: false
  initContainers:
  - {name: setup, image: "setup:latest", imagePullPolicy: Never}
  - name: proxy
    image: proxy@sha256:0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef
    restartPolicy: Always
    startupProbe: {grpc: {port: 9000}, terminationGracePeriodSeconds: 5}
  containers:
  - name: web
    image: web:1
    livenessProbe:
      httpGet: {path: /live, port: http, scheme: HTTPS, httpHeaders: [{name: X-Probe, value: live}]}
      initialDelaySeconds: 3
      timeoutSeconds: 2
      periodSeconds: 5
      successThreshold: 1
      failureThreshold: 4
    readinessProbe: {tcpSocket: {port: 80}}
    lifecycle: {postStart: {exec: {command: [warm]}}, preStop: {sleep: {seconds: 5}}}
    restartPolicy: Never
    restartPolicyRules: [{action: Restart, exitCodes: {operator: In, values: [42]}}]
---
subresource: status
patch:
  status:
    initContainerStatuses:
    - {name: setup, image: setup, imageID: "", ready: false, restartCount: 1, state: {waiting: {reason: CrashLoopBackOff}}}
---
apiVersion: v1
kind: Pod
metadata: {name: env}
spec:
  automountServiceAccountToken: false
  volumes: [{name: scratch}]
  containers:
  - name: web
    image: web:1
    env:
    - {name: PLAIN, value: text}
    - {name: NODE, valueFrom: {fieldRef: {apiVersion: v1, fieldPath: spec.nodeName}}}
    - {name: APP, valueFrom: {fieldRef: {fieldPath: "metadata.labels['app']"}}}
    - {name: CPU, valueFrom: {resourceFieldRef: {resource: limits.cpu, divisor: 1m}}}
    - {name: MODE, valueFrom: {configMapKeyRef: {name: settings, key: mode}}}
    - {name: KEY, valueFrom: {secretKeyRef: {name: keys, key: api, optional: true}}}
    - {name: FILE, valueFrom: {fileKeyRef: {volumeName: scratch, path: vars, key: FILE}}}
    envFrom: [{prefix: APP_, configMapRef: {name: settings}}, {secretRef: {name: keys}}]
---
apiVersion: v1
kind: Pod
metadata: {name: volumes}
spec:
  automountServiceAccountToken: false
  volumes:
  - {name: scratch, emptyDir: {medium: Memory, sizeLimit: 1Gi}}
  - {name: host, hostPath: {path: /srv, type: Directory}}
  - {name: disk, persistentVolumeClaim: {claimName: data}}
  - {name: keys, secret: {secretName: keys, defaultMode: 256, items: [{key: api, path: api.key, mode: 256}]}}
  - {name: settings, configMap: {name: settings}}
  - {name: model, image: {reference: "model:1"}}
  - name: about
    downwardAPI:
      items:
      - {path: labels, fieldRef: {fieldPath: metadata.labels}}
      - {path: memory, resourceFieldRef: {containerName: web, resource: requests.memory, divisor: 1Mi}}
  - name: all
    projected:
      sources:
      - serviceAccountToken: {path: token, expirationSeconds: 900}
      - configMap: {name: settings, items: [{key: mode, path: mode}]}
      - secret: {name: keys, items: [{key: api, path: api}]}
  - name: temporary
    ephemeral: {volumeClaimTemplate: {metadata: {labels: {app: web}}, spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Gi}}}}}
  containers:
  - name: web
    image: web:1
    volumeMounts:
    - {name: scratch, mountPath: /tmp, subPath: web}
    - {name: host, mountPath: /srv, readOnly: true, recursiveReadOnly: Enabled, mountPropagation: None, subPathExpr: $(POD)}
    volumeDevices: [{name: disk, devicePath: /dev/data}]
---
apiVersion: v1
kind: Pod
metadata:
  name: secure
  annotations: {container.apparmor.security.beta.kubernetes.io/web: localhost/web}
spec:
  automountServiceAccountToken: false
  os: {name: linux}
  hostUsers: false
  hostPID: false
  hostIPC: false
  hostNetwork: false
  shareProcessNamespace: true
  securityContext:
    runAsUser: 1000
    runAsGroup: 1000
    fsGroup: 2000
    fsGroupChangePolicy: OnRootMismatch
    supplementalGroups: [3000]
    supplementalGroupsPolicy: Strict
    seLinuxChangePolicy: Recursive
    sysctls: [{name: net.core.somaxconn, value: "1024"}]
    seccompProfile: {type: Localhost, localhostProfile: web.json}
    appArmorProfile: {type: RuntimeDefault}
  containers:
  - name: web
    image: web:1
    securityContext: {runAsUser: 1001, privileged: false, allowPrivilegeEscalation: false, procMount: Unmasked, capabilities: {drop: [ALL]}}
---
apiVersion: v1
kind: Pod
metadata: {name: names}
spec:
  automountServiceAccountToken: false
  hostname: web
  subdomain: front
  hostnameOverride: web.example.com
  setHostnameAsFQDN: false
  hostAliases: [{ip: 10.0.0.9, hostnames: [db.example.com]}]
  dnsPolicy: None
  dnsConfig: {nameservers: [10.0.0.53], searches: [example.com], options: [{name: ndots, value: "2"}]}
  resources: {limits: {cpu: "2", memory: 1Gi}}
  resourceClaims: [{name: gpu, resourceClaimName: gpu}]
  containers:
  - name: web
    image: web:1
    resources: {requests: {cpu: 500m}, limits: {memory: 512Mi, hugepages-2Mi: 4Mi, example.com/dongle: "1"}, claims: [{name: gpu}]}
---
apiVersion: v1
kind: Pod
metadata: {name: windows}
spec:
  automountServiceAccountToken: false
  os: {name: windows}
  hostNetwork: true
  securityContext: {windowsOptions: {hostProcess: true, runAsUserName: 'NT AUTHORITY\SYSTEM', gmsaCredentialSpecName: web}}
  containers: [{name: web, image: "web:1", ports: [{containerPort: 80, hostPort: 80}]}]
---
apiVersion: v1
kind: Pod
metadata: {name: placed, labels: {app: web, release: one}}
spec:
  automountServiceAccountToken: false
  containers: [{name: web, image: "web:1"}]
  schedulingGates: [{name: example.com/quota}]
  nodeSelector: {disk: ssd}
  tolerations:
  - {key: dedicated, operator: Equal, value: web, effect: NoExecute, tolerationSeconds: 30}
  - {operator: Exists}
  topologySpreadConstraints:
  - {maxSkew: 1, minDomains: 2, topologyKey: zone, whenUnsatisfiable: DoNotSchedule, nodeTaintsPolicy: Honor, matchLabelKeys: [release], labelSelector: {matchLabels: {app: web}}}
  affinity:
    nodeAffinity:
      requiredDuringSchedulingIgnoredDuringExecution:
        nodeSelectorTerms: [{matchExpressions: [{key: cores, operator: Gt, values: ["4"]}], matchFields: [{key: metadata.name, operator: In, values: [one]}]}]
      preferredDuringSchedulingIgnoredDuringExecution: [{weight: 10, preference: {matchExpressions: [{key: fast, operator: Exists}]}}]
    podAffinity:
      requiredDuringSchedulingIgnoredDuringExecution:
      - {topologyKey: zone, namespaces: [shop], matchLabelKeys: [release], labelSelector: {matchExpressions: [{key: app, operator: In, values: [db]}]}}
    podAntiAffinity:
      preferredDuringSchedulingIgnoredDuringExecution: [{weight: 50, podAffinityTerm: {topologyKey: host, mismatchLabelKeys: [release], labelSelector: {}}}]
---
apiVersion: v1
kind: PodTemplate
metadata: {name: foreign-volumes}
template:
  spec:
    containers: [{name: web, image: "web:1"}]
    volumes:
    - {name: git, gitRepo: {repository: repo, directory: src}}
    - {name: nfs, nfs: {server: files, path: /export}}
    - {name: gce, gcePersistentDisk: {pdName: disk, partition: 1}}
    - {name: aws, awsElasticBlockStore: {volumeID: disk}}
    - {name: iscsi, iscsi: {targetPortal: "10.0.0.3:3260", iqn: "iqn.2020-01.com.example:disk", lun: 1, chapAuthSession: false}}
    - {name: fc, fc: {targetWWNs: [wwn], lun: 1}}
    - {name: rbd, rbd: {monitors: [ceph], image: disk}}
    - {name: gluster, glusterfs: {endpoints: gluster, path: disk}}
    - {name: flocker, flocker: {datasetName: disk}}
    - {name: quobyte, quobyte: {registry: "registry:7861", volume: disk}}
    - {name: flex, flexVolume: {driver: example.com/flex, options: {size: big}}}
    - {name: azure, azureDisk: {diskName: disk, diskURI: "https://example.com/disk", kind: Shared}}
    - {name: scaleio, scaleIO: {gateway: gateway, system: one, volumeName: disk}}
    - {name: csi, csi: {driver: csi.example.com, nodePublishSecretRef: {name: keys}}}
