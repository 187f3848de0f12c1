# A small server's applications, for the tests of `wherry status` and `wherry console`.
apiVersion: v1
kind: Namespace
metadata: {name: shop}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: web, namespace: shop}
spec:
  replicas: 2
  selector: {matchLabels: {app: web}}
  template:
    metadata: {labels: {app: web}}
    spec:
      containers:
        - name: app
          image: app:v1
          imagePullPolicy: Never
          args: [do, "echo listening on port 8080", serve]
          env: [{name: PASSWORD, valueFrom: {secretKeyRef: {name: database, key: password}}}]
          readinessProbe: {httpGet: {port: 8080}, periodSeconds: 1, timeoutSeconds: 20}
---
apiVersion: v1
kind: Secret
metadata: {name: database, namespace: shop}
stringData: {password: swordfish}
---
apiVersion: v1
kind: Service
metadata: {name: web, namespace: shop}
spec: {selector: {app: web}, ports: [{name: http, port: 80, targetPort: 8080}]}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: web
  namespace: shop
  annotations: {nginx.ingress.kubernetes.io/ssl-redirect: "false"}
spec:
  tls: [{hosts: [shop.example.com], secretName: web-tls}]
  rules:
    - host: shop.example.com
      http: {paths: [{path: /, pathType: Prefix, backend: {service: {name: web, port: {name: http}}}}]}
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: database, namespace: shop}
spec:
  selector: {matchLabels: {app: database}}
  template:
    metadata: {labels: {app: database}}
    spec:
      containers:
        - name: app
          image: app:v1
          imagePullPolicy: Never
          args: [do, "fill 48", "grow /data/tables 12 0", "echo <img src=x onerror=alert(1)> \e[31mis\e[0m text\e[2J", serve]
          volumeMounts: [{name: data, mountPath: /data}]
  volumeClaimTemplates:
    - metadata: {name: data}
      spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 64Mi}}}
---
apiVersion: v1
kind: Service
metadata: {name: database, namespace: shop}
spec: {type: NodePort, selector: {app: database}, ports: [{port: 5432, targetPort: 8080, nodePort: 30432}]}
---
apiVersion: batch/v1
kind: CronJob
metadata: {name: invoices, namespace: shop}
spec:
  schedule: "0 3 29 2 *"
  jobTemplate:
    spec:
      backoffLimit: 0
      template:
        spec:
          restartPolicy: Never
          containers:
            - {name: app, image: "app:v1", imagePullPolicy: Never, args: [do, "echo the mail server refused the password", "exit 3"]}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: wiki}
spec:
  selector: {matchLabels: {app: wiki}}
  template:
    metadata: {labels: {app: wiki}, annotations: {wherry/sleep-after: 2s}}
    spec:
      containers: [{name: app, image: "app:v1", imagePullPolicy: Never, ports: [{containerPort: 8080}]}]
