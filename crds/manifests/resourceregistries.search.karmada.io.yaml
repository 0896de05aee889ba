apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: resourceregistries.search.karmada.io
spec:
  group: search.karmada.io
  names:
    kind: ResourceRegistry
    plural: resourceregistries
    singular: resourceregistry
  scope: Cluster
  versions:
  - name: v1beta1
    schema:
      openAPIV3Schema:
        description: >-
          Caches kinds from member clusters on the hub, readable by every user authorized
          for search or proxying.
        properties:
          spec:
            description: The kinds to cache, and the clusters to cache them from.
            properties:
              backendStore:
                description: "Not supported: the cache is in memory."
                nullable: true
                properties:
                  openSearch:
                    description: An OpenSearch cluster.
                    nullable: true
                    properties:
                      addresses:
                        description: The URLs of the OpenSearch cluster.
                        items:
                          type: string
                        type: array
                      secretRef:
                        description: The Secret with its credentials.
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
                    required:
                    - addresses
                    - secretRef
                    type: object
                type: object
              resourceSelectors:
                description: The kinds to cache.
                items:
                  description: A kind to cache.
                  properties:
                    apiVersion:
                      description: The kind's API version.
                      type: string
                    kind:
                      description: The kind's name.
                      type: string
                    namespace:
                      description: Restricts the cache to objects in this namespace.
                      type: string
                  required:
                  - apiVersion
                  - kind
                  type: object
                type: array
              targetCluster:
                description: The clusters to cache from. An empty selector matches all clusters.
                properties:
                  clusterNames:
                    description: Restricts the selection to these clusters.
                    items:
                      type: string
                    type: array
                  exclude:
                    description: Excludes these clusters.
                    items:
                      type: string
                    type: array
                  fieldSelector:
                    description: Restricts the selection to clusters with a matching provider, region or zone.
                    nullable: true
                    properties:
                      matchExpressions:
                        description: >-
                          Requirements that must all match. Only the operators `In` and `NotIn` are
                          allowed.
                        items:
                          description: A requirement on one label or field.
                          properties:
                            key:
                              description: The label key or field name.
                              type: string
                            operator:
                              description: "`In` or `NotIn`; for labels also `Exists` or `DoesNotExist`."
                              type: string
                            values:
                              description: The operands of `In` and `NotIn`.
                              items:
                                type: string
                              type: array
                          required:
                          - key
                          - operator
                          type: object
                        type: array
                    type: object
                  labelSelector:
                    description: Restricts the selection to clusters with matching labels.
                    nullable: true
                    properties:
                      matchExpressions:
                        description: Additional requirements, each on one label.
                        items:
                          description: A requirement on one label or field.
                          properties:
                            key:
                              description: The label key or field name.
                              type: string
                            operator:
                              description: "`In` or `NotIn`; for labels also `Exists` or `DoesNotExist`."
                              type: string
                            values:
                              description: The operands of `In` and `NotIn`.
                              items:
                                type: string
                              type: array
                          required:
                          - key
                          - operator
                          type: object
                        type: array
                      matchLabels:
                        additionalProperties:
                          type: string
                        description: Labels that must be present with exactly these values.
                        type: object
                    type: object
                type: object
            required:
            - resourceSelectors
            - targetCluster
            type: object
          status:
            description: Reserved for other controllers.
            nullable: true
            properties:
              conditions:
                description: >-
                  Regatta sets no conditions. A response from the cache has a warning for each
                  cluster that the cache lacks.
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
            type: object
        required:
        - spec
        title: ResourceRegistry
        type: object
    served: true
    storage: true
    subresources:
      status: {}
