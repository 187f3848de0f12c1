apiVersion: v1
kind: Service
metadata: {name: inside}
spec:
  selector: {app: web}
  sessionAffinity: ClientIP
  sessionAffinityConfig: {clientIP: {timeoutSeconds: 600}}
  internalTrafficPolicy: Local
  trafficDistribution: PreferSameZone
  ipFamilyPolicy: PreferDualStack
  ipFamilies: [IPv4]
  ports: [{name: http, port: 80, targetPort: http, appProtocol: http}, {name: dns, port: 53, protocol: UDP}]
---
patch: {spec: {type: NodePort}}
---
patch: {spec: {type: ExternalName, externalName: example.com, internalTrafficPolicy: null}}
---
patch: {spec: {type: ClusterIP, externalName: null, externalIPs: [192.0.2.1]}}
---
apiVersion: v1
kind: Service
metadata: {name: outside}
spec:
  type: LoadBalancer
  externalTrafficPolicy: Local
  healthCheckNodePort: 30011
  loadBalancerClass: example.com/balancer
  loadBalancerSourceRanges: [192.0.2.0/24]
  allocateLoadBalancerNodePorts: true
  ports: [{port: 443, nodePort: 30010}]
---
subresource: status
patch: {status: {loadBalancer: {ingress: [{ip: 192.0.2.7}, {hostname: lb.example.com}]}}}
---
patch: {spec: {type: ClusterIP, loadBalancerSourceRanges: null}}
---
apiVersion: v1
kind: Service
metadata: {name: headless}
spec: {clusterIP: None, selector: {app: db}}
---
apiVersion: v1
kind: Service
metadata: {name: manual}
spec: {clusterIP: None, clusterIPs: [None], ports: [{port: 5432}]}
---
apiVersion: v1
kind: Service
metadata: {name: alias}
spec: {type: ExternalName, externalName: db.example.com.}
---
apiVersion: v1
kind: Endpoints
metadata: {name: manual}
subsets:
- addresses: [{ip: 10.1.0.5, hostname: db, nodeName: one}]
  notReadyAddresses: [{ip: 10.1.0.6}]
  ports: [{name: sql, port: 5432, appProtocol: postgres}]
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata: {name: manual, labels: {kubernetes.io/service-name: manual}}
addressType: IPv4
ports: [{name: sql, port: 5432, protocol: TCP, appProtocol: postgres}]
endpoints: [{addresses: [10.1.0.5], hostname: db, nodeName: one, conditions: {ready: true}, hints: {forZones: [{name: west}], forNodes: [{name: one}]}}]
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata: {name: web, annotations: {kubernetes.io/ingress.class: edge}}
spec:
  ingressClassName: edge
  defaultBackend: {resource: {apiGroup: example.com, kind: Bucket, name: static}}
  tls: [{hosts: ["*.example.com"], secretName: certificate}]
  rules:
  - host: shop.example.com
    http:
      paths:
      - {path: /, pathType: Prefix, backend: {service: {name: inside, port: {number: 80}}}}
      - {path: /old, pathType: ImplementationSpecific, backend: {service: {name: inside, port: {name: http}}}}
---
subresource: status
patch: {status: {loadBalancer: {ingress: [{ip: 192.0.2.7, hostname: lb.example.com}]}}}
---
apiVersion: networking.k8s.io/v1
kind: IngressClass
metadata: {name: edge}
spec: {controller: example.com/edge, parameters: {apiGroup: example.com, kind: Settings, name: edge, scope: Namespace, namespace: edge}}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: db}
spec:
  podSelector: {matchLabels: {app: db}}
  ingress: [{from: [{podSelector: {matchLabels: {app: web}}}], ports: [{port: sql}]}]
  egress: [{to: [{ipBlock: {cidr: 10.0.0.0/8, except: [10.1.0.0/16]}}], ports: [{protocol: UDP, port: 5000, endPort: 6000}]}]
---
apiVersion: networking.k8s.io/v1
kind: IPAddress
metadata: {name: 192.0.2.9}
spec: {parentRef: {group: example.com, resource: gateways, namespace: edge, name: one}}
---
apiVersion: networking.k8s.io/v1
kind: ServiceCIDR
metadata: {name: extra}
spec: {cidrs: ["fd00:1::/112"]}
