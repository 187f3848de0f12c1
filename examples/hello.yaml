# A web server behind a Service that is open on port 30080 of the machine.
#
#   kubectl apply -f examples/hello.yaml
#   curl localhost:30080
#   kubectl set image deployment/hello web=nginx:1.29-alpine
#
# The rollout needs no preStop hook to lose no request: each pod is drained
# before it is told to stop.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: hello
spec:
  replicas: 4
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {app: hello}
  template:
    metadata:
      labels: {app: hello}
    spec:
      containers:
        - name: web
          image: nginx:1.28-alpine
          ports:
            - {name: http, containerPort: 80}
          readinessProbe:
            httpGet: {port: http}
            periodSeconds: 2
---
apiVersion: v1
kind: Service
metadata:
  name: hello
spec:
  type: NodePort
  selector: {app: hello}
  ports:
    - {port: 80, targetPort: http, nodePort: 30080}
