# Three tiers: an Ingress, a web Deployment, and a store that keeps its data on
# a PersistentVolumeClaim. docs/running.md walks through it.
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: notes
spec:
  rules:
    - host: notes.localhost
      http:
        paths:
          - path: /
            pathType: Prefix
            backend:
              service: {name: web, port: {name: http}}
---
apiVersion: v1
kind: Service
metadata:
  name: web
spec:
  selector: {app: notes, tier: web}
  ports:
    - {name: http, port: 80, targetPort: http}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: web
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {app: notes, tier: web}
  template:
    metadata:
      labels: {app: notes, tier: web}
    spec:
      securityContext: {runAsUser: 1000}
      containers:
        - name: web
          image: notes:v1
          imagePullPolicy: Never
          args: [web]
          env:
            - {name: STORE_URL, value: "http://store"}
          ports:
            - {name: http, containerPort: 8080}
          readinessProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 1
            timeoutSeconds: 10
---
apiVersion: v1
kind: Service
metadata:
  name: store
spec:
  selector: {app: notes, tier: store}
  ports:
    - {name: http, port: 80, targetPort: http}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: notes
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 100Mi}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: store
spec:
  # One writer at a time: the old pod is gone before the new one starts.
  strategy: {type: Recreate}
  selector:
    matchLabels: {app: notes, tier: store}
  template:
    metadata:
      labels: {app: notes, tier: store}
    spec:
      securityContext: {runAsUser: 1000, fsGroup: 1000}
      containers:
        - name: store
          image: notes:v1
          imagePullPolicy: Never
          args: [store]
          ports:
            - {name: http, containerPort: 8080}
          readinessProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 1
            timeoutSeconds: 10
          volumeMounts:
            - {name: data, mountPath: /data}
      volumes:
        - name: data
          persistentVolumeClaim: {claimName: notes}
