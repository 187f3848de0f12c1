apiVersion: v1
kind: ServiceAccount
metadata: {name: hook}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: hook}
rules: [{apiGroups: [""], resources: [secrets], verbs: [create, delete]}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: hook}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: hook}
subjects: [{kind: ServiceAccount, name: hook}]
---
apiVersion: batch/v1
kind: Job
metadata: {name: hook}
spec:
  template:
    spec: {serviceAccountName: hook, restartPolicy: Never, containers: [{name: hook, image: "hook:1"}]}
---
apiVersion: v1
kind: Pod
metadata: {name: no-rights}
spec: {restartPolicy: Never, containers: [{name: hook, image: "hook:1"}]}
