{apiVersion: v1, kind: Secret, metadata: {name: login}, stringData: {password: oarlock}}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: data}
spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Mi}}}
---
apiVersion: v1
kind: Pod
metadata: {name: keeper}
spec:
  automountServiceAccountToken: false
  volumes:
    - {name: bin, hostPath: {path: /mnt/bin}}
    - {name: data, persistentVolumeClaim: {claimName: data}}
    - {name: scratch, emptyDir: {}}
    - {name: login, secret: {secretName: login}}
  containers:
    - name: app
      image: note:v1
      args: [append /data/starts here, append /scratch/starts there, cat /data/starts /scratch/starts /login/password, serve]
      volumeMounts:
        - {name: bin, mountPath: /bin}
        - {name: data, mountPath: /data}
        - {name: scratch, mountPath: /scratch}
        - {name: login, mountPath: /login}
---
apiVersion: v1
kind: Pod
metadata: {name: job}
spec:
  automountServiceAccountToken: false
  restartPolicy: Never
  volumes: [{name: bin, hostPath: {path: /mnt/bin}}]
  containers:
    - {name: app, image: "note:v1", args: [echo it failed, exit 3], volumeMounts: [{name: bin, mountPath: /bin}]}
