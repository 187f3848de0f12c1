apiVersion: v1
kind: Pod
metadata: {name: sleeper, annotations: {wherry/sleep-after: 2s}}
spec:
  automountServiceAccountToken: false
  volumes: [{name: bin, hostPath: {path: /mnt/bin}}]
  containers:
    - {name: app, image: "pushed:v1", args: [echo awake, serve], volumeMounts: [{name: bin, mountPath: /bin}]}
---
apiVersion: v1
kind: Pod
metadata: {name: gone}
spec:
  automountServiceAccountToken: false
  restartPolicy: Never
  volumes: [{name: bin, hostPath: {path: /mnt/bin}}]
  containers:
    - {name: app, image: "note:v1", args: [echo last words], volumeMounts: [{name: bin, mountPath: /bin}]}
