apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: boats.harbour.example.com}
spec:
  group: harbour.example.com
  scope: Namespaced
  names: {kind: Boat, listKind: Fleet, plural: boats, shortNames: [bt], categories: [vessels]}
  versions:
  - name: v1
    served: true
    storage: true
    subresources:
      status: {}
      scale: {specReplicasPath: .spec.crew, statusReplicasPath: .status.aboard, labelSelectorPath: .status.selector}
    selectableFields: [{jsonPath: .spec.rig}]
    additionalPrinterColumns:
    - {name: Rig, type: string, jsonPath: .spec.rig}
    - {name: Crew, type: integer, jsonPath: .spec.crew}
    - {name: Length, type: number, jsonPath: .spec.length, priority: 1}
    - {name: Afloat, type: boolean, jsonPath: .status.afloat}
    - {name: Sails, type: string, jsonPath: .spec.sails}
    - {name: Main, type: string, jsonPath: '.spec.sails[?(@.name=="main")].area'}
    - {name: Launched, type: date, jsonPath: .spec.launched}
    schema:
      openAPIV3Schema:
        type: object
        required: [spec]
        x-kubernetes-validations: [{rule: "self.metadata.name.size() < 20"}]
        properties:
          spec:
            type: object
            required: [rig]
            x-kubernetes-validations:
            - {rule: "self.crew <= self.berths", messageExpression: "self.berths == 1 ? 'there is one berth' : 'there are too few berths'", fieldPath: .crew, reason: FieldValueForbidden}
            properties:
              rig: {type: string, enum: [gaff, lug], maxLength: 8, x-kubernetes-validations: [{rule: self == oldSelf, message: a rig cannot be changed}]}
              crew: {type: integer, format: int32, default: 1}
              berths: {type: integer, minimum: 1, maximum: 12, default: 4}
              length: {type: number, minimum: 0, exclusiveMinimum: true}
              launched: {type: string, format: date-time}
              callSign: {type: string, pattern: "^[A-Z]{4}$", nullable: true}
              draught: {x-kubernetes-int-or-string: true}
              flags: {type: array, maxItems: 3, x-kubernetes-list-type: set, items: {type: string, maxLength: 8}}
              cargo: {type: object, maxProperties: 2, additionalProperties: {type: integer}}
              notes: {type: object, x-kubernetes-preserve-unknown-fields: true}
              papers: {type: object, x-kubernetes-embedded-resource: true, x-kubernetes-preserve-unknown-fields: true}
              mooring:
                type: object
                properties: {quay: {type: string}, buoy: {type: integer}}
                oneOf: [{required: [quay]}, {required: [buoy]}]
              sails:
                type: array
                maxItems: 9
                x-kubernetes-list-type: map
                x-kubernetes-list-map-keys: [name]
                items:
                  type: object
                  required: [name]
                  properties: {name: {type: string, minLength: 1}, area: {type: integer, default: 10, multipleOf: 5}}
          status:
            type: object
            default: {}
            properties:
              afloat: {type: boolean, default: false}
              aboard: {type: integer}
              selector: {type: string}
              port: {type: string, maxLength: 10, x-kubernetes-validations: [{rule: "self != ''"}]}
  - name: v1beta1
    served: true
    storage: false
    deprecated: true
    schema:
      openAPIV3Schema:
        type: object
        properties:
          spec:
            type: object
            properties: {rig: {type: string, default: lug}, oars: {type: integer, default: 2}}
---
apiVersion: harbour.example.com/v1
kind: Boat
metadata: {name: albion, labels: {class: wherry}, finalizers: [example.com/moored]}
spec:
  rig: gaff
  crew: 2
  length: 17.5
  launched: "2020-01-01T00:00:00Z"
  callSign: MABC
  draught: 10%
  flags: [red, blue]
  cargo: {coal: 40}
  notes: {anything: [1, {goes: true}]}
  papers: {apiVersion: v1, kind: ConfigMap, metadata: {name: papers, labels: {a: b}, stray: 1}, data: {a: b}}
  mooring: {quay: north}
  sails: [{name: main, area: 100}, {name: jib}]
  unknown: dropped
status: {afloat: true}
---
subresource: status
patch: {status: {afloat: true, aboard: 2, selector: class=wherry, port: Norwich}, spec: {berths: 9}, metadata: {labels: {ignored: "yes"}}}
---
subresource: scale
patch: {spec: {replicas: 3}}
---
patch: {spec: {callSign: null, cargo: {timber: 3}}, status: {aboard: 7}}
---
apiVersion: harbour.example.com/v1beta1
kind: Boat
metadata: {name: maud}
spec: {crew: 3}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: tides.harbour.example.com}
spec:
  group: harbour.example.com
  scope: Cluster
  names: {kind: Tide, plural: tides}
  conversion:
    strategy: Webhook
    webhook:
      conversionReviewVersions: [v1]
      clientConfig: {service: {namespace: default, name: convert, path: /convert}}
  versions:
  - name: v1
    served: true
    storage: true
    schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}
---
patch: {spec: {names: {categories: [water]}}}
---
subresource: status
patch: {status: {storedVersions: [v1]}}
---
apiVersion: harbour.example.com/v1
kind: Tide
metadata: {name: spring}
height: 3
status: {rising: true}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: wrecks.harbour.example.com}
spec:
  group: harbour.example.com
  scope: Cluster
  names: {kind: Wreck, plural: wrecks}
  versions:
  - name: v1
    served: true
    storage: true
    schema:
      openAPIV3Schema:
        type: object
        properties:
          untyped: {}
          depth: {type: integer, default: deep}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: charts.harbour.example.com}
spec:
  group: harbour.example.com
  scope: Cluster
  names: {kind: Chart, plural: charts}
  versions:
  - name: v1
    served: true
    storage: true
    schema:
      openAPIV3Schema:
        type: object
        properties:
          mistyped: {type: integer, x-kubernetes-validations: [{rule: "self == 'a'"}]}
          costly: {type: array, items: {type: string}, x-kubernetes-validations: [{rule: "self.all(a, self.all(b, a.contains(b)))"}]}
