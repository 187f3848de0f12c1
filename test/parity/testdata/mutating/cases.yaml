# Each case is policies, which are bound to the objects that have its label, and a write.
# A policy matches the creation of pods and is never reinvoked, unless it says otherwise.
# The write creates a pod, unless the case has a path and a body.
- name: apply
  policies:
  - mutations: [{apply: 'Object{metadata: Object.metadata{labels: {"a": "b"}}, spec: Object.spec{initContainers: [Object.spec.initContainers{name: "mesh", image: "mesh:1"}]}}'}]
- name: apply-merges-by-key
  policies:
  - mutations: [{apply: 'Object{spec: Object.spec{containers: object.spec.containers.map(c, Object.spec.containers{name: c.name, env: [Object.spec.containers.env{name: "A", value: c.image}]})}}'}]
- name: apply-atomic
  policies:
  - mutations: [{apply: 'Object{spec: Object.spec{tolerations: [Object.spec.tolerations{operator: "Exists"}]}}'}]
- name: apply-unknown-field
  policies:
  - mutations: [{apply: 'Object{spec: Object.spec{colour: "red"}}'}]
- name: apply-wrong-type
  policies:
  - mutations: [{apply: 'Object{spec: Object.spec{hostname: 1}}'}]
- name: apply-wrong-type-name
  policies:
  - mutations: [{apply: 'Object{spec: Object.status{hostname: "a"}}'}]
- name: apply-invalid-result
  policies:
  - mutations: [{apply: 'Object{spec: Object.spec{hostname: "Not_A_Name"}}'}]
- name: json
  policies:
  - mutations: [{json: '[JSONPatch{op: "add", path: "/metadata/labels/" + jsonpatch.escapeKey("a.b/c"), value: "d"}, JSONPatch{op: "copy", from: "/metadata/name", path: "/spec/hostname"}]'}]
- name: json-object-value
  policies:
  - mutations: [{json: '[JSONPatch{op: "add", path: "/spec/tolerations/-", value: Object.spec.tolerations{key: "a", operator: "Exists"}}]'}]
- name: json-failed-test
  policies:
  - mutations: [{json: '[JSONPatch{op: "add", path: "/spec/hostname", value: "a"}, JSONPatch{op: "test", path: "/metadata/name", value: "other"}]'}]
- name: json-missing-path
  policies:
  - mutations: [{json: '[JSONPatch{op: "remove", path: "/spec/affinity"}]'}]
- name: json-unknown-field
  policies:
  - failurePolicy: Ignore
    mutations: [{json: '[JSONPatch{op: "add", path: "/spec/colour", value: "red"}]'}]
- name: json-wrong-type
  policies:
  - mutations: [{json: '[JSONPatch{op: "add", path: "/spec/hostname", value: 1}]'}]
- name: json-removes-a-default
  policies:
  - mutations: [{json: '[JSONPatch{op: "remove", path: "/spec/dnsPolicy"}]'}]
- name: in-order
  policies:
  - mutations:
    - {apply: 'Object{spec: Object.spec{hostname: "a"}}'}
    - {json: '[JSONPatch{op: "add", path: "/spec/subdomain", value: object.spec.hostname + "b"}]'}
- name: error-fails
  policies:
  - mutations: [{apply: 'Object{spec: Object.spec{hostname: object.spec.missing}}'}]
- name: error-ignored
  policies:
  - failurePolicy: Ignore
    mutations:
    - {apply: 'Object{spec: Object.spec{hostname: "a"}}'}
    - {apply: 'Object{spec: Object.spec{hostname: object.spec.missing}}'}
    - {apply: 'Object{spec: Object.spec{subdomain: "b"}}'}
- name: variables
  policies:
  - variables: [{name: a, expression: object.metadata.name}, {name: b, expression: 'variables.a + "-" + namespaceObject.metadata.name'}]
    mutations: [{apply: 'Object{spec: Object.spec{hostname: variables.b}}'}]
- name: variables-are-fresh
  policies:
  - variables: [{name: count, expression: string(object.metadata.labels.size())}]
    mutations:
    - {apply: 'Object{metadata: Object.metadata{labels: {"a": variables.count}}}'}
    - {apply: 'Object{metadata: Object.metadata{labels: {"b": variables.count}}}'}
- name: variable-of-a-patch-type
  policies:
  - variables: [{name: spec, expression: 'Object.spec{hostname: "a"}'}]
    mutations: [{apply: 'Object{spec: variables.spec}'}]
- name: request
  policies:
  - mutations: [{apply: 'Object{metadata: Object.metadata{annotations: {"a": request.operation + request.resource.resource + string(oldObject == null) + string(authorizer.group("").resource("pods").check("get").allowed())}}}'}]
- name: condition-false
  policies:
  - matchConditions: [{name: a, expression: object.spec.missing}, {name: b, expression: "false"}]
    mutations: [{apply: 'Object{spec: Object.spec{hostname: "a"}}'}]
- name: condition-error
  policies:
  - matchConditions: [{name: a, expression: object.spec.missing == 1}]
    mutations: [{apply: 'Object{spec: Object.spec{hostname: "a"}}'}]
- name: condition-false-outweighs-error
  policies:
  - matchConditions: [{name: a, expression: object.spec.missing == 1}, {name: b, expression: "false"}]
    mutations: [{apply: 'Object{spec: Object.spec{hostname: "a"}}'}]
- name: condition-with-a-variable
  policies:
  - variables: [{name: a, expression: "true"}]
    matchConditions: [{name: a, expression: variables.a}]
    mutations: [{apply: 'Object{spec: Object.spec{hostname: "a"}}'}]
- name: param
  paramRef: {name: first, parameterNotFoundAction: Deny}
  policies:
  - paramKind: {apiVersion: v1, kind: ConfigMap}
    mutations: [{apply: 'Object{spec: Object.spec{hostname: params.data.word}}'}]
- name: params
  paramRef: {selector: {matchLabels: {param: "yes"}}, parameterNotFoundAction: Deny}
  policies:
  - paramKind: {apiVersion: v1, kind: ConfigMap}
    mutations: [{apply: 'Object{metadata: Object.metadata{labels: {string(params.metadata.name): string(params.data.word)}}}'}]
- name: param-missing
  paramRef: {name: missing, parameterNotFoundAction: Deny}
  policies:
  - paramKind: {apiVersion: v1, kind: ConfigMap}
    mutations: [{apply: 'Object{spec: Object.spec{hostname: "a"}}'}]
- name: param-missing-allowed
  paramRef: {name: missing, parameterNotFoundAction: Allow}
  policies:
  - paramKind: {apiVersion: v1, kind: ConfigMap}
    mutations: [{apply: 'Object{spec: Object.spec{hostname: "a"}}'}]
- name: param-unbound
  policies:
  - paramKind: {apiVersion: v1, kind: ConfigMap}
    mutations: [{apply: 'Object{spec: Object.spec{hostname: params == null ? "none" : "some"}}'}]
- name: reinvoked-by-itself
  policies:
  - reinvocationPolicy: IfNeeded
    mutations: [{json: '[JSONPatch{op: "add", path: "/spec/hostname", value: object.spec.?hostname.orValue("") + "a"}]'}]
- name: reinvoked-after-built-in-steps
  policies:
  - reinvocationPolicy: IfNeeded
    mutations:
    - {apply: 'Object{spec: Object.spec{containers: [Object.spec.containers{name: "mesh", image: "mesh:1"}]}}'}
    - {apply: 'Object{metadata: Object.metadata{labels: {"mounts": string(object.spec.containers.filter(c, has(c.volumeMounts)).size())}}}'}
- name: a-new-label-selects-nothing
  policies:
  - mutations: [{apply: 'Object{metadata: Object.metadata{labels: {"new": "yes"}}}'}]
  - matchConstraints:
      objectSelector: {matchLabels: {new: "yes"}}
      resourceRules: [{operations: [CREATE], apiGroups: [""], apiVersions: [v1], resources: [pods]}]
    mutations: [{apply: 'Object{spec: Object.spec{hostname: "a"}}'}]
- name: deletes
  bindingRules: [{operations: [DELETE], apiGroups: [""], apiVersions: [v1], resources: [pods]}]
  policies:
  - matchConstraints: {resourceRules: [{operations: [CREATE, DELETE], apiGroups: [""], apiVersions: [v1], resources: [pods]}]}
    mutations: [{apply: 'Object{spec: Object.spec{hostname: "a"}}'}]
- name: wrong-result
  policies:
  - mutations: [{apply: '[JSONPatch{op: "remove", path: "/spec"}]'}, {json: 'Object{}'}]
- name: no-mutations
  policies:
  - {}
- name: equivalent-version
  path: /apis/autoscaling/v1/namespaces/mutating/horizontalpodautoscalers
  body: {spec: {scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: web}, maxReplicas: 3, targetCPUUtilizationPercentage: 50}}
  policies:
  - matchConstraints: {resourceRules: [{operations: [CREATE], apiGroups: [autoscaling], apiVersions: [v2], resources: [horizontalpodautoscalers]}]}
    mutations: [{json: '[JSONPatch{op: "replace", path: "/spec/metrics/0/resource/target/averageUtilization", value: 70}]'}]
# No policy, but the other admission that is about a write's contents: this asks for system:masters.
- name: masters
  path: /apis/certificates.k8s.io/v1/certificatesigningrequests
  body: {spec: {signerName: kubernetes.io/kube-apiserver-client, usages: [client auth], request: LS0tLS1CRUdJTiBDRVJUSUZJQ0FURSBSRVFVRVNULS0tLS0KTUlIZ01JR0hBZ0VBTUNVeEZ6QVZCZ05WQkFvTURuTjVjM1JsYlRwdFlYTjBaWEp6TVFvd0NBWURWUVFEREFGMQpNRmt3RXdZSEtvWkl6ajBDQVFZSUtvWkl6ajBEQVFjRFFnQUVodUo5dDBYNlhWUzl4ejRDQ2FQbkdCRHpFakVPCmYvQWJ4N2NCNkpaYTNwdXl5ZnBjaDh6YVQ3T2NhSThHeUFZMW1wK2thdFFNbmlzK2lZSVp4OEEyYWFBQU1Bb0cKQ0NxR1NNNDlCQU1DQTBnQU1FVUNJRUlOaGJCdWJxM2o3WG9pUXBkbnZRdGM4eHdtYmhlWnE0MVhmV2h1dU9idwpBaUVBc0tMVkFjaVRyMk9tRTdHV3lxelUxazZVR2xrQlZlRzEza1BFemFhZzF1Zz0KLS0tLS1FTkQgQ0VSVElGSUNBVEUgUkVRVUVTVC0tLS0tCg==}}
