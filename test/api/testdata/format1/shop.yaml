apiVersion: v1
kind: List
items:
  - {apiVersion: v1, kind: Namespace, metadata: {name: shop, labels: {pod-security.kubernetes.io/enforce: baseline}}}
  - apiVersion: apiextensions.k8s.io/v1
    kind: CustomResourceDefinition
    metadata: {name: boats.shop.example.com}
    spec:
      group: shop.example.com
      scope: Namespaced
      names: {plural: boats, kind: Boat}
      versions:
        - name: v1
          served: true
          storage: true
          subresources: {status: {}}
          schema:
            openAPIV3Schema:
              type: object
              properties:
                spec:
                  type: object
                  x-kubernetes-validations: [{rule: self.oars % 2 == 0, message: oars come in pairs}]
                  properties: {oars: {type: integer, default: 2}, motto: {type: string}, serial: {type: integer}}
  - {apiVersion: shop.example.com/v1, kind: Boat, metadata: {name: skiff, namespace: shop, finalizers: [example.com/moor]}, spec: {motto: "côte à côte ⛵", serial: 9007199254740993}}
  - {apiVersion: scheduling.k8s.io/v1, kind: PriorityClass, metadata: {name: shop}, value: 100}
  - {apiVersion: storage.k8s.io/v1, kind: StorageClass, metadata: {name: shop}, provisioner: wherry/local, reclaimPolicy: Retain}
  - {apiVersion: rbac.authorization.k8s.io/v1, kind: ClusterRole, metadata: {name: shop}, rules: [{apiGroups: [shop.example.com], resources: [boats], verbs: [get]}]}
  - {apiVersion: v1, kind: ResourceQuota, metadata: {name: room, namespace: shop}, spec: {hard: {pods: "20", requests.cpu: "4", count/boats.shop.example.com: "1"}}}
  - {apiVersion: v1, kind: LimitRange, metadata: {name: small, namespace: shop}, spec: {limits: [{type: Container, defaultRequest: {cpu: 100m}}]}}
  - {apiVersion: v1, kind: ServiceAccount, metadata: {name: clerk, namespace: shop}}
  - {apiVersion: v1, kind: Secret, type: kubernetes.io/service-account-token, metadata: {name: clerk, namespace: shop, annotations: {kubernetes.io/service-account.name: clerk}}}
  - {apiVersion: v1, kind: Secret, metadata: {name: login, namespace: shop}, stringData: {password: only-a-fixture}}
  - {apiVersion: v1, kind: ConfigMap, metadata: {name: settings, namespace: shop}, data: {colour: green}, binaryData: {icon: AP8A/w==}}
  - {apiVersion: rbac.authorization.k8s.io/v1, kind: Role, metadata: {name: pods, namespace: shop}, rules: [{apiGroups: [""], resources: [pods], verbs: [list]}]}
  - apiVersion: rbac.authorization.k8s.io/v1
    kind: RoleBinding
    metadata: {name: clerk, namespace: shop}
    roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: shop}
    subjects: [{kind: ServiceAccount, name: clerk, namespace: shop}]
  - {apiVersion: v1, kind: Service, metadata: {name: web, namespace: shop}, spec: {type: NodePort, selector: {app: web}, ports: [{port: 80, targetPort: 8080, nodePort: 30080}]}}
  - {apiVersion: v1, kind: Service, metadata: {name: db, namespace: shop}, spec: {clusterIP: None, selector: {app: db}, ports: [{port: 5432}]}}
  - apiVersion: apps/v1
    kind: Deployment
    metadata: {name: web, namespace: shop, annotations: {wherry/rollback-on-failure: "true", wherry/restart-on-config-change: "true"}}
    spec:
      replicas: 2
      selector: {matchLabels: {app: web}}
      template:
        metadata: {labels: {app: web}, annotations: {wherry/drain-timeout: 20s}}
        spec:
          serviceAccountName: clerk
          priorityClassName: shop
          containers: [{name: web, image: "web:v1", envFrom: [{configMapRef: {name: settings}}, {secretRef: {name: login}}], readinessProbe: {httpGet: {port: 8080}}}]
  - apiVersion: apps/v1
    kind: StatefulSet
    metadata: {name: db, namespace: shop}
    spec:
      serviceName: db
      selector: {matchLabels: {app: db}}
      template: {metadata: {labels: {app: db}}, spec: {containers: [{name: db, image: "db:v1", volumeMounts: [{name: data, mountPath: /data}]}]}}
      volumeClaimTemplates: [{metadata: {name: data}, spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Gi}}}}]
  - apiVersion: apps/v1
    kind: DaemonSet
    metadata: {name: agent, namespace: shop}
    spec: {selector: {matchLabels: {app: agent}}, template: {metadata: {labels: {app: agent}}, spec: {containers: [{name: agent, image: "agent:v1"}]}}}
  - {apiVersion: v1, kind: ReplicationController, metadata: {name: old, namespace: shop}, spec: {template: {metadata: {labels: {app: old}}, spec: {containers: [{name: old, image: "old:v1"}]}}}}
  - {apiVersion: batch/v1, kind: Job, metadata: {name: migrate, namespace: shop}, spec: {template: {spec: {restartPolicy: Never, containers: [{name: job, image: "job:v1"}]}}}}
  - apiVersion: batch/v1
    kind: CronJob
    metadata: {name: report, namespace: shop}
    spec: {schedule: "0 3 * * *", suspend: true, jobTemplate: {spec: {template: {spec: {restartPolicy: Never, containers: [{name: job, image: "job:v1"}]}}}}}
  - {apiVersion: policy/v1, kind: PodDisruptionBudget, metadata: {name: web, namespace: shop}, spec: {minAvailable: 1, selector: {matchLabels: {app: web}}}}
  - {apiVersion: autoscaling/v2, kind: HorizontalPodAutoscaler, metadata: {name: web, namespace: shop}, spec: {maxReplicas: 4, scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: web}}}
  - {apiVersion: networking.k8s.io/v1, kind: Ingress, metadata: {name: web, namespace: shop}, spec: {defaultBackend: {service: {name: web, port: {number: 80}}}}}
  - {apiVersion: networking.k8s.io/v1, kind: NetworkPolicy, metadata: {name: closed, namespace: shop}, spec: {podSelector: {}}}
  - {apiVersion: coordination.k8s.io/v1, kind: Lease, metadata: {name: leader, namespace: shop}, spec: {holderIdentity: web, leaseDurationSeconds: 15}}
  - apiVersion: admissionregistration.k8s.io/v1
    kind: ValidatingAdmissionPolicy
    metadata: {name: shop}
    spec:
      matchConstraints: {resourceRules: [{apiGroups: [""], apiVersions: [v1], resources: [configmaps], operations: [CREATE]}]}
      validations: [{expression: "object.metadata.name != 'banned'", message: that name is banned}]
  - {apiVersion: admissionregistration.k8s.io/v1, kind: ValidatingAdmissionPolicyBinding, metadata: {name: shop}, spec: {policyName: shop, validationActions: [Deny]}}
  - apiVersion: admissionregistration.k8s.io/v1
    kind: ValidatingWebhookConfiguration
    metadata: {name: shop}
    webhooks: [{name: idle.shop.example.com, admissionReviewVersions: [v1], sideEffects: None, clientConfig: {service: {namespace: shop, name: web}}}]
