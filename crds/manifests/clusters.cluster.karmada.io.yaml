apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: clusters.cluster.karmada.io
spec:
  group: cluster.karmada.io
  names:
    kind: Cluster
    plural: clusters
    shortNames:
    - cluster
    singular: storedcluster
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.kubernetesVersion
      name: Version
      type: string
    - jsonPath: .spec.syncMode
      name: Mode
      type: string
    - jsonPath: .status.conditions[?(@.type=="Ready")].status
      name: Ready
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    - jsonPath: .spec.zones
      name: Zones
      priority: 1
      type: string
    - jsonPath: .spec.region
      name: Region
      priority: 1
      type: string
    - jsonPath: .spec.provider
      name: Provider
      priority: 1
      type: string
    - jsonPath: .spec.apiEndpoint
      name: API-Endpoint
      priority: 1
      type: string
    - jsonPath: .spec.proxyURL
      name: Proxy-URL
      priority: 1
      type: string
    name: v1beta1
    schema:
      openAPIV3Schema:
        description: A member cluster. `regatta join` creates one.
        properties:
          spec:
            description: >-
              The member cluster's endpoint, its credentials, and the attributes by which
              placements select it.
            properties:
              apiEndpoint:
                description: >-
                  The URL of the member's API server. It takes precedence over the server in the
                  stored kubeconfig.
                nullable: true
                type: string
              id:
                description: >-
                  The UID of the member's `kube-system` namespace. Nothing is written to an API
                  server with a different UID.
                nullable: true
                type: string
              impersonatorSecretRef:
                description: >-
                  The hub Secret whose `token` is authorized only to impersonate users in the
                  member cluster.
                nullable: true
                properties:
                  name:
                    description: The Secret's name.
                    type: string
                  namespace:
                    description: The Secret's namespace.
                    type: string
                required:
                - name
                - namespace
                type: object
              insecureSkipTLSVerification:
                description: >-
                  If true, the member's certificate is not verified. An on-path attacker can then
                  read the credentials.
                nullable: true
                type: boolean
              provider:
                description: The member's infrastructure provider, for field selectors.
                nullable: true
                type: string
              proxyHeader:
                additionalProperties:
                  type: string
                description: >-
                  Headers sent with CONNECT to an `http` or `https` proxy. Multiple values of a
                  header are comma-separated.
                type: object
              proxyURL:
                description: >-
                  The URL of an `http`, `https` or `socks5` proxy for connections to the member
                  cluster.
                nullable: true
                type: string
              region:
                description: The member's region, for field selectors.
                nullable: true
                type: string
              resourceModels:
                description: The size grades by which the status counts nodes. Defaults to nine grades.
                items:
                  description: One size grade of nodes.
                  properties:
                    grade:
                      description: The grade's rank. A higher grade has more free resources.
                      format: int64
                      minimum: 0.0
                      type: integer
                    ranges:
                      description: The range of each free resource on a node of this grade.
                      items:
                        description: A range of free amounts of one resource.
                        properties:
                          max:
                            description: The exclusive upper bound.
                            pattern: >-
                              ^[+-]?([0-9]{1,19}(\.[0-9]{0,18})?|\.[0-9]{1,18})([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]{1,3})?$
                            x-kubernetes-int-or-string: true
                          min:
                            description: The inclusive lower bound.
                            pattern: >-
                              ^[+-]?([0-9]{1,19}(\.[0-9]{0,18})?|\.[0-9]{1,18})([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]{1,3})?$
                            x-kubernetes-int-or-string: true
                          name:
                            description: "`cpu`, `memory`, `storage` or `ephemeral-storage`."
                            type: string
                        required:
                        - max
                        - min
                        - name
                        type: object
                      type: array
                  required:
                  - grade
                  - ranges
                  type: object
                type: array
              secretRef:
                description: |-
                  The hub Secret with the credentials: the key `kubeconfig`, or the keys `token` and `caBundle`, which take
                  precedence.
                nullable: true
                properties:
                  name:
                    description: The Secret's name.
                    type: string
                  namespace:
                    description: The Secret's namespace.
                    type: string
                required:
                - name
                - namespace
                type: object
              syncMode:
                description: "`Push`: the hub connects to the member. `Pull` is not supported yet."
                type: string
              taints:
                description: >-
                  Taints that prevent scheduling new templates to the cluster, unless their
                  policy tolerates them.
                items:
                  description: >-
                    A taint excludes a cluster from scheduling, unless the template's policy
                    tolerates it.
                  properties:
                    effect:
                      description: "`NoSchedule` or `NoExecute`. Both prevent scheduling new templates; `NoExecute` also evicts existing ones."
                      enum:
                      - NoSchedule
                      - NoExecute
                      - PreferNoSchedule
                      type: string
                    key:
                      description: The key that tolerations match.
                      type: string
                    timeAdded:
                      description: The time at which a `NoExecute` taint was added. Admission sets it if omitted.
                      format: date-time
                      nullable: true
                      type: string
                    value:
                      description: An optional value that a toleration can require.
                      nullable: true
                      type: string
                  required:
                  - effect
                  - key
                  type: object
                type: array
              zone:
                description: A single zone. Admission moves it into `zones`.
                nullable: true
                type: string
              zones:
                description: The zones that the member spans, for field selectors.
                items:
                  type: string
                type: array
            required:
            - syncMode
            type: object
          status:
            description: >-
              The last observed state of the member cluster. While it is not Ready, only the
              conditions are updated.
            nullable: true
            properties:
              apiEnablements:
                description: The kinds that the member serves.
                items:
                  description: The kinds served in one API version.
                  properties:
                    groupVersion:
                      description: The API version, such as `apps/v1`.
                      type: string
                    resources:
                      description: The kinds served in this API version.
                      items:
                        description: One kind that a member serves.
                        properties:
                          kind:
                            description: The kind, as used in manifests.
                            type: string
                          name:
                            description: The plural resource name, as used in URLs.
                            type: string
                        required:
                        - kind
                        - name
                        type: object
                      type: array
                  required:
                  - groupVersion
                  type: object
                type: array
              conditions:
                description: "`Ready` and `CompleteAPIEnablements`, and any conditions that other controllers write."
                items:
                  description: One aspect of an object's state, with its reason.
                  properties:
                    lastTransitionTime:
                      description: The time at which `status` last changed.
                      format: date-time
                      type: string
                    message:
                      description: A human-readable explanation of `status`.
                      maxLength: 32768
                      type: string
                    observedGeneration:
                      description: The `metadata.generation` for which the condition was computed.
                      format: int64
                      minimum: 0.0
                      nullable: true
                      type: integer
                    reason:
                      description: A machine-readable reason for `status`, as a single word.
                      maxLength: 1024
                      type: string
                    status:
                      description: "`True`, `False` or `Unknown`."
                      enum:
                      - "True"
                      - "False"
                      - Unknown
                      type: string
                    type:
                      description: The condition type, such as `Ready`.
                      maxLength: 316
                      type: string
                  required:
                  - lastTransitionTime
                  - message
                  - reason
                  - status
                  - type
                  type: object
                type: array
              connectionFailure:
                description: >-
                  The cause of a `Ready` condition with the reason `ClusterNotReachable`, if it
                  is a TLS or authentication failure.
                enum:
                - CertificateNameMismatch
                - UnknownCertificateAuthority
                - CertificateExpired
                - CredentialsRejected
                - null
                nullable: true
                type: string
              kubernetesVersion:
                description: The version of the member's API server.
                nullable: true
                type: string
              nodeSummary:
                description: The member's node counts.
                nullable: true
                properties:
                  readyNum:
                    description: The number of nodes that are Ready.
                    format: int32
                    nullable: true
                    type: integer
                  totalNum:
                    description: The number of nodes.
                    format: int32
                    nullable: true
                    type: integer
                type: object
              remedyActions:
                description: Reserved for other controllers. Regatta does not read it.
                items:
                  type: string
                type: array
              resourceSummary:
                description: The allocatable resources of the nodes, and the resource requests of the pods.
                nullable: true
                properties:
                  allocatable:
                    additionalProperties:
                      pattern: >-
                        ^[+-]?([0-9]{1,19}(\.[0-9]{0,18})?|\.[0-9]{1,18})([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]{1,3})?$
                      x-kubernetes-int-or-string: true
                    description: The allocatable resources of the nodes.
                    type: object
                  allocatableModelings:
                    description: The number of nodes in each grade of `spec.resourceModels`.
                    items:
                      description: The node count of one grade.
                      properties:
                        count:
                          description: The number of nodes in the grade.
                          format: int64
                          type: integer
                        grade:
                          description: The grade.
                          format: int64
                          type: integer
                      required:
                      - count
                      - grade
                      type: object
                    type: array
                  allocated:
                    additionalProperties:
                      pattern: >-
                        ^[+-]?([0-9]{1,19}(\.[0-9]{0,18})?|\.[0-9]{1,18})([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]{1,3})?$
                      x-kubernetes-int-or-string: true
                    description: The requests of unfinished pods that are bound to a node.
                    type: object
                  allocating:
                    additionalProperties:
                      pattern: >-
                        ^[+-]?([0-9]{1,19}(\.[0-9]{0,18})?|\.[0-9]{1,18})([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]{1,3})?$
                      x-kubernetes-int-or-string: true
                    description: The requests of pods that are not bound to a node.
                    type: object
                type: object
              secretVersion:
                description: >-
                  The `resourceVersion` of the Secret in `secretRef` that the hub authenticates
                  with.
                nullable: true
                type: string
            type: object
        required:
        - spec
        title: Cluster
        type: object
    served: true
    storage: true
    subresources:
      status: {}
