apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: clusterresourcebindings.work.karmada.io
spec:
  group: work.karmada.io
  names:
    categories:
    - karmada-io
    kind: ClusterResourceBinding
    plural: clusterresourcebindings
    shortNames:
    - crb
    singular: clusterresourcebinding
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.conditions[?(@.type=="Scheduled")].status
      name: Scheduled
      type: string
    - jsonPath: .status.conditions[?(@.type=="FullyApplied")].status
      name: FullyApplied
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha2
    schema:
      openAPIV3Schema:
        description: >-
          Records the clusters that a cluster-scoped template is propagated to. Regatta
          writes it.
        properties:
          spec:
            description: >-
              The template, the settings copied from its policy, and every cluster that may
              have a member object.
            properties:
              clusters:
                description: >-
                  The target clusters that the template's own policy selects. `requiredBy` may
                  add others.
                items:
                  description: A cluster that the template is propagated to.
                  properties:
                    completions:
                      description: The completions assigned to this cluster, for a divided Job.
                      format: int32
                      nullable: true
                      type: integer
                    name:
                      description: The cluster's name.
                      type: string
                    replicas:
                      description: The replica count in this cluster, for kinds that have replicas.
                      format: int32
                      nullable: true
                      type: integer
                  required:
                  - name
                  type: object
                type: array
              components:
                description: The components of a workload that has several pod templates.
                items:
                  description: One pod template of a workload.
                  properties:
                    name:
                      description: The component's name.
                      maxLength: 32
                      type: string
                    replicaRequirements:
                      description: The scheduling requirements of each pod.
                      nullable: true
                      properties:
                        nodeClaim:
                          description: The pod's constraints on nodes.
                          nullable: true
                          properties:
                            hardNodeAffinity:
                              description: The pod's required node affinity.
                              type: object
                              x-kubernetes-preserve-unknown-fields: true
                            nodeSelector:
                              additionalProperties:
                                type: string
                              description: The pod's node selector.
                              type: object
                            tolerations:
                              description: The pod's tolerations.
                              items:
                                description: A toleration allows scheduling to clusters that have a matching taint.
                                properties:
                                  effect:
                                    description: The taint's effect. Omit it to tolerate all effects.
                                    nullable: true
                                    type: string
                                  key:
                                    description: The taint's key. Omit it, with operator `Exists`, to tolerate all keys.
                                    nullable: true
                                    type: string
                                  operator:
                                    description: "`Equal` (the default) compares `value`; `Exists` matches any value."
                                    nullable: true
                                    type: string
                                  tolerationSeconds:
                                    description: >-
                                      The number of seconds for which a `NoExecute` taint is tolerated before
                                      eviction. Omit it for no limit.
                                    format: int64
                                    nullable: true
                                    type: integer
                                  value:
                                    description: The value that the taint must have, for operator `Equal`.
                                    nullable: true
                                    type: string
                                type: object
                              type: array
                          type: object
                        priorityClassName:
                          description: The name of the pod's PriorityClass.
                          nullable: true
                          type: string
                        resourceRequest:
                          additionalProperties:
                            pattern: >-
                              ^[+-]?([0-9]{1,19}(\.[0-9]{0,18})?|\.[0-9]{1,18})([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]{1,3})?$
                            x-kubernetes-int-or-string: true
                          description: The pod's resource requests.
                          type: object
                      type: object
                    replicas:
                      description: The component's pod count.
                      format: int32
                      type: integer
                  required:
                  - name
                  - replicas
                  type: object
                type: array
              conflictResolution:
                default: Abort
                description: The action to take if a member cluster already has an object with the same name.
                enum:
                - Abort
                - AdoptIfIdentical
                - Overwrite
                type: string
              dataReclaimPolicy:
                description: The policy's reclaim setting for member objects that contain data.
                enum:
                - Retain
                - Delete
                - null
                nullable: true
                type: string
              driftPolicy:
                description: The policy's drift settings.
                nullable: true
                properties:
                  ignoredPaths:
                    description: >-
                      JSON pointers to fields that are set on creation, and are managed by the member
                      cluster afterwards.
                    items:
                      type: string
                    maxItems: 64
                    type: array
                  mode:
                    default: Revert
                    description: |-
                      `Revert` restores the hub's values. `Hold` leaves the changes until the next change on the hub. `ReportOnly`
                      never writes a member object.
                    enum:
                    - Revert
                    - Hold
                    - ReportOnly
                    type: string
                type: object
              failedClusters:
                description: |-
                  The clusters from which application failover has evicted this version of the template. They are excluded until
                  the workload is healthy elsewhere, the template or placement is edited, or it is rebalanced.
                items:
                  type: string
                type: array
              failover:
                description: The policy's failover settings.
                nullable: true
                properties:
                  application:
                    description: Evicts a workload that remains unhealthy in a cluster.
                    nullable: true
                    properties:
                      decisionConditions:
                        description: The criteria by which a workload counts as failed.
                        properties:
                          tolerationSeconds:
                            default: 300
                            description: The number of seconds for which the workload may remain unhealthy.
                            format: int32
                            type: integer
                        type: object
                      gracePeriodSeconds:
                        description: |-
                          With `Gracefully`: the number of seconds for which a member object without a ready pod waits for a healthy
                          replacement. Defaults to 600.
                        format: int32
                        nullable: true
                        type: integer
                      purgeMode:
                        default: Gracefully
                        description: |-
                          When the failed member object is deleted: `Gracefully` after its replacement is healthy, `Directly` before that,
                          or `Never`.
                        enum:
                        - Directly
                        - Gracefully
                        - Never
                        - Immediately
                        - Graciously
                        type: string
                      statePreservation:
                        description: The status values to pass to the replacement.
                        nullable: true
                        properties:
                          rules:
                            description: One rule for each value.
                            items:
                              description: >-
                                Copies a status value of the evicted member object to a label on its
                                replacement.
                              properties:
                                aliasLabelName:
                                  description: The label's key.
                                  type: string
                                jsonPath:
                                  description: >-
                                    The JSONPath of the value in the evicted object's status, such as
                                    `{.checkpoint.id}`.
                                  type: string
                              required:
                              - aliasLabelName
                              - jsonPath
                              type: object
                            type: array
                        required:
                        - rules
                        type: object
                    required:
                    - decisionConditions
                    type: object
                  cluster:
                    description: Configures eviction from a cluster with a `NoExecute` taint.
                    nullable: true
                    properties:
                      purgeMode:
                        default: Gracefully
                        description: |-
                          When the evicted member object is deleted: `Gracefully` after its replacement is healthy, or `Directly` before
                          that.
                        enum:
                        - Directly
                        - Gracefully
                        type: string
                      statePreservation:
                        description: The status values to pass to the replacement.
                        nullable: true
                        properties:
                          rules:
                            description: One rule for each value.
                            items:
                              description: >-
                                Copies a status value of the evicted member object to a label on its
                                replacement.
                              properties:
                                aliasLabelName:
                                  description: The label's key.
                                  type: string
                                jsonPath:
                                  description: >-
                                    The JSONPath of the value in the evicted object's status, such as
                                    `{.checkpoint.id}`.
                                  type: string
                              required:
                              - aliasLabelName
                              - jsonPath
                              type: object
                            type: array
                        required:
                        - rules
                        type: object
                    type: object
                type: object
              gracefulEvictionTasks:
                description: >-
                  The evictions in progress. Their clusters are excluded from scheduling until
                  they complete.
                items:
                  description: An eviction of a workload from a cluster that is in progress.
                  properties:
                    clustersBeforeFailover:
                      description: The target clusters at the time the eviction started.
                      items:
                        type: string
                      type: array
                    creationTimestamp:
                      description: The time at which the eviction started.
                      format: date-time
                      nullable: true
                      type: string
                    fromCluster:
                      description: The cluster from which the workload is evicted.
                      type: string
                    gracePeriodSeconds:
                      description: The maximum number of seconds to wait for a healthy replacement.
                      format: int32
                      nullable: true
                      type: integer
                    message:
                      description: A human-readable explanation of the eviction.
                      maxLength: 1024
                      nullable: true
                      type: string
                    preservedLabelState:
                      additionalProperties:
                        type: string
                      description: Labels for the replacement, read from the evicted object's status.
                      type: object
                    producer:
                      description: The controller that started the eviction.
                      type: string
                    purgeMode:
                      description: When the evicted member object is deleted.
                      enum:
                      - Directly
                      - Gracefully
                      - Never
                      - Immediately
                      - Graciously
                      - null
                      nullable: true
                      type: string
                    reason:
                      description: A machine-readable reason for the eviction, as a single word.
                      maxLength: 32
                      minLength: 1
                      type: string
                    replicas:
                      description: The replica count that the cluster had.
                      format: int32
                      nullable: true
                      type: integer
                    suppressDeletion:
                      description: "`true` retains the evicted member object; `false` allows its immediate deletion."
                      nullable: true
                      type: boolean
                  required:
                  - fromCluster
                  - producer
                  - reason
                  type: object
                type: array
              inheritedLabels:
                additionalProperties:
                  additionalProperties:
                    type: string
                  type: object
                description: >-
                  By cluster, the labels that a member object has inherited from the failed one
                  that it replaces.
                type: object
              placement:
                description: The policy's placement. Unset for a dependency that has no policy of its own.
                nullable: true
                properties:
                  clusterAffinities:
                    description: Groups of clusters to try in order. Mutually exclusive with `clusterAffinity`.
                    items:
                      description: One group of clusters to try.
                      properties:
                        affinityName:
                          description: The selector's name in status and messages.
                          maxLength: 32
                          minLength: 1
                          type: string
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
                        overflowAffinities:
                          description: >-
                            Selectors for the clusters that receive, in order, the replicas that exceed
                            this group's capacity.
                          items:
                            description: A named cluster selector.
                            properties:
                              affinityName:
                                description: The selector's name in status and messages.
                                maxLength: 32
                                minLength: 1
                                type: string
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
                            required:
                            - affinityName
                            type: object
                          type: array
                      required:
                      - affinityName
                      type: object
                    type: array
                  clusterAffinity:
                    description: The clusters to select. Omit it to select all.
                    nullable: true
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
                  clusterTolerations:
                    description: Tolerations for cluster taints.
                    items:
                      description: A toleration allows scheduling to clusters that have a matching taint.
                      properties:
                        effect:
                          description: The taint's effect. Omit it to tolerate all effects.
                          nullable: true
                          type: string
                        key:
                          description: The taint's key. Omit it, with operator `Exists`, to tolerate all keys.
                          nullable: true
                          type: string
                        operator:
                          description: "`Equal` (the default) compares `value`; `Exists` matches any value."
                          nullable: true
                          type: string
                        tolerationSeconds:
                          description: >-
                            The number of seconds for which a `NoExecute` taint is tolerated before
                            eviction. Omit it for no limit.
                          format: int64
                          nullable: true
                          type: integer
                        value:
                          description: The value that the taint must have, for operator `Equal`.
                          nullable: true
                          type: string
                      type: object
                    type: array
                  replicaScheduling:
                    description: >-
                      Whether replicas are duplicated in each cluster or divided among them. Omit it
                      to duplicate them.
                    nullable: true
                    properties:
                      replicaDivisionPreference:
                        description: "For `Divided`: `Weighted` (the default) divides by weight; `Aggregated` packs the replicas into few clusters."
                        enum:
                        - Aggregated
                        - Weighted
                        - null
                        nullable: true
                        type: string
                      replicaSchedulingType:
                        default: Divided
                        description: "`Duplicated` runs all replicas in each cluster. `Divided` divides them among the clusters."
                        enum:
                        - Duplicated
                        - Divided
                        type: string
                      weightPreference:
                        description: "For `Weighted`: the source of the weights. Omit it for equal weights."
                        nullable: true
                        properties:
                          dynamicWeight:
                            description: "`AvailableReplicas` weights each cluster by its available replicas. Takes precedence over static weights."
                            enum:
                            - AvailableReplicas
                            - null
                            nullable: true
                            type: string
                          staticWeightList:
                            description: Static weights. A cluster that no entry matches receives no replicas.
                            items:
                              description: A static weight for a set of clusters.
                              properties:
                                targetCluster:
                                  description: The clusters that each have this weight.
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
                                weight:
                                  description: The weight, at least 1.
                                  format: int64
                                  minimum: 1.0
                                  type: integer
                              required:
                              - targetCluster
                              - weight
                              type: object
                            type: array
                        type: object
                    type: object
                  spreadConstraints:
                    description: Bounds on the number of clusters, regions, zones or providers that are selected.
                    items:
                      description: Bounds on the number of groups that a template is spread over.
                      properties:
                        maxGroups:
                          description: The maximum number of groups. Omit it for no limit.
                          format: int64
                          nullable: true
                          type: integer
                        minGroups:
                          description: The minimum number of groups. Defaults to 1.
                          format: int64
                          nullable: true
                          type: integer
                        spreadByField:
                          description: >-
                            The cluster field to group by. Defaults to `cluster` unless `spreadByLabel` is
                            set.
                          enum:
                          - cluster
                          - region
                          - zone
                          - provider
                          - null
                          nullable: true
                          type: string
                        spreadByLabel:
                          description: The key of the cluster label whose value to group by.
                          nullable: true
                          type: string
                      type: object
                    type: array
                  whenNoClusterFits:
                    description: "The action on existing member objects when no cluster qualifies: `Keep` (the default) or `Remove`."
                    enum:
                    - Keep
                    - Remove
                    - null
                    nullable: true
                    type: string
                  workloadAffinity:
                    description: Affinity and anti-affinity between workloads.
                    nullable: true
                    properties:
                      affinity:
                        description: Workloads in the same group are scheduled to the same clusters.
                        nullable: true
                        properties:
                          groupByLabelKey:
                            description: A label key. Workloads with the same value for this label form a group.
                            type: string
                        required:
                        - groupByLabelKey
                        type: object
                      antiAffinity:
                        description: Workloads in the same group are scheduled to different clusters.
                        nullable: true
                        properties:
                          groupByLabelKey:
                            description: A label key. Workloads with the same value for this label form a group.
                            type: string
                        required:
                        - groupByLabelKey
                        type: object
                    type: object
                type: object
              preserveResourcesOnDeletion:
                description: If true, member objects are released instead of deleted.
                nullable: true
                type: boolean
              preservedIn:
                description: |-
                  Clusters in which a released workload depends on the template. The template's member objects there are also
                  released.
                items:
                  type: string
                type: array
              propagateDeps:
                description: If true, the template's dependencies are propagated to its clusters.
                nullable: true
                type: boolean
              replacements:
                description: >-
                  The clusters that a `replacedBy` of `["*"]` refers to. Used when a separate
                  list per entry would be too large.
                items:
                  type: string
                type: array
              replicaRequirements:
                description: The scheduling requirements of one replica.
                nullable: true
                properties:
                  namespace:
                    description: The namespace whose ResourceQuotas apply.
                    nullable: true
                    type: string
                  nodeClaim:
                    description: The pod's constraints on nodes.
                    nullable: true
                    properties:
                      hardNodeAffinity:
                        description: The pod's required node affinity.
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                      nodeSelector:
                        additionalProperties:
                          type: string
                        description: The pod's node selector.
                        type: object
                      tolerations:
                        description: The pod's tolerations.
                        items:
                          description: A toleration allows scheduling to clusters that have a matching taint.
                          properties:
                            effect:
                              description: The taint's effect. Omit it to tolerate all effects.
                              nullable: true
                              type: string
                            key:
                              description: The taint's key. Omit it, with operator `Exists`, to tolerate all keys.
                              nullable: true
                              type: string
                            operator:
                              description: "`Equal` (the default) compares `value`; `Exists` matches any value."
                              nullable: true
                              type: string
                            tolerationSeconds:
                              description: >-
                                The number of seconds for which a `NoExecute` taint is tolerated before
                                eviction. Omit it for no limit.
                              format: int64
                              nullable: true
                              type: integer
                            value:
                              description: The value that the taint must have, for operator `Equal`.
                              nullable: true
                              type: string
                          type: object
                        type: array
                    type: object
                  priorityClassName:
                    description: The name of the pod's PriorityClass.
                    nullable: true
                    type: string
                  resourceRequest:
                    additionalProperties:
                      pattern: >-
                        ^[+-]?([0-9]{1,19}(\.[0-9]{0,18})?|\.[0-9]{1,18})([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]{1,3})?$
                      x-kubernetes-int-or-string: true
                    description: The pod's resource requests.
                    type: object
                type: object
              replicaStatus:
                description: >-
                  The policy's setting for how replica counts are aggregated into the template's
                  status.
                enum:
                - Summed
                - Scaled
                - null
                nullable: true
                type: string
              replicas:
                description: The template's replica count, for kinds that have one.
                format: int32
                nullable: true
                type: integer
              requiredBy:
                description: >-
                  The bindings that depend on this template. It is propagated to all of their
                  clusters.
                items:
                  description: A binding that depends on this template.
                  properties:
                    clusters:
                      description: The dependent binding's clusters.
                      items:
                        description: A cluster that the template is propagated to.
                        properties:
                          completions:
                            description: The completions assigned to this cluster, for a divided Job.
                            format: int32
                            nullable: true
                            type: integer
                          name:
                            description: The cluster's name.
                            type: string
                          replicas:
                            description: The replica count in this cluster, for kinds that have replicas.
                            format: int32
                            nullable: true
                            type: integer
                        required:
                        - name
                        type: object
                      type: array
                    deleteData:
                      description: "True if the dependent's policy has `dataReclaimPolicy: Delete`."
                      nullable: true
                      type: boolean
                    inactiveIn:
                      description: |-
                        The clusters in which the dependent retains the dependency but requests no writes to it: the dependent is
                        suspended, frozen or retained there, or its policy no longer has `propagateDeps`.
                      items:
                        type: string
                      type: array
                    name:
                      description: The dependent binding's name.
                      type: string
                    namespace:
                      description: The dependent binding's namespace.
                      nullable: true
                      type: string
                    preserved:
                      description: True if the dependent's member objects are released instead of deleted.
                      nullable: true
                      type: boolean
                  required:
                  - name
                  type: object
                type: array
              rescheduleTriggeredAt:
                description: The time of the latest rebalance request.
                format: date-time
                nullable: true
                type: string
              resource:
                description: The template. It must be in the binding's namespace.
                properties:
                  apiVersion:
                    description: The API version in which member objects are written.
                    type: string
                  kind:
                    description: The template's kind.
                    type: string
                  name:
                    description: The template's name.
                    type: string
                  namespace:
                    description: The template's namespace, if the kind is namespaced.
                    nullable: true
                    type: string
                  resourceVersion:
                    description: >-
                      Left empty, so that editing the template does not require a write to the
                      binding.
                    nullable: true
                    type: string
                  uid:
                    description: The template's UID.
                    nullable: true
                    type: string
                required:
                - apiVersion
                - kind
                - name
                type: object
              retained:
                description: |-
                  Clusters that are no longer targets, and retain their member object because of its data. The object is reused if
                  the cluster becomes a target again, and is deleted with the template.
                items:
                  description: A member object that is retained in a cluster which is no longer a target.
                  properties:
                    name:
                      description: The cluster's name.
                      type: string
                    prune:
                      description: If true, the member object and its data are deleted. `regatta prune` sets it.
                      nullable: true
                      type: boolean
                    reason:
                      description: |-
                        `HoldsData` for a volume claim, volume or snapshot; `OwnsData` for an object whose deletion would
                        garbage-collect one; `DeletionProtected` for an object with the deletion-protection label.
                      enum:
                      - HoldsData
                      - OwnsData
                      - DeletionProtected
                      type: string
                  required:
                  - name
                  - reason
                  type: object
                type: array
              retiring:
                description: >-
                  Pending removals from clusters. An entry remains until its member object is
                  confirmed deleted or released.
                items:
                  description: A removal from a cluster that is decided but not yet confirmed.
                  properties:
                    action:
                      description: "`Delete` deletes the member object. `Release` leaves it running, without Regatta's labels and annotations."
                      enum:
                      - Delete
                      - Release
                      type: string
                    deleteData:
                      description: |-
                        True if every policy that placed the member object there has `dataReclaimPolicy: Delete`. Otherwise an object
                        that contains data moves to `retained`.
                      nullable: true
                      type: boolean
                    name:
                      description: The cluster's name.
                      type: string
                    replacedBy:
                      description: >-
                        The replacement clusters. A healthy member object remains until it is healthy
                        in these clusters.
                      items:
                        type: string
                      type: array
                  required:
                  - action
                  - name
                  type: object
                type: array
              rollout:
                description: The revisions of a staged rollout, and the revision of each cluster.
                nullable: true
                properties:
                  awaitsApproval:
                    description: The name of the stage that is waiting for approval.
                    nullable: true
                    type: string
                  clusters:
                    description: The per-cluster state of the rollout that is in progress or has failed.
                    items:
                      description: The state of one cluster in a rollout.
                      properties:
                        healthySince:
                          description: The time since which the cluster has continuously met the gate.
                          format: date-time
                          nullable: true
                          type: string
                        message:
                          description: The reason why the cluster failed.
                          nullable: true
                          type: string
                        name:
                          description: The cluster's name.
                          type: string
                        revision:
                          description: The revision number that the cluster runs.
                          format: int64
                          type: integer
                        stage:
                          description: "The cluster's stage: `(others)` if it matches none, and `(late)` if it was added after its stage started."
                          type: string
                        started:
                          description: |-
                            The time at which the cluster was assigned that revision.
                            It is unset while the cluster waits for its first updated pod.
                          format: date-time
                          nullable: true
                          type: string
                        state:
                          description: The cluster's progress with the latest revision.
                          enum:
                          - Waiting
                          - Updating
                          - Soaking
                          - Passed
                          - Failed
                          - Excused
                          type: string
                        unproven:
                          description: >-
                            True if the cluster passed without a pod of the revision, which does not
                            validate the revision.
                          nullable: true
                          type: boolean
                      required:
                      - name
                      - revision
                      - stage
                      - state
                      type: object
                    type: array
                  lastGood:
                    description: The revision number of every cluster, unless `clusters` specifies another.
                    format: int64
                    type: integer
                  paused:
                    description: >-
                      If true, no further cluster is updated, for this revision or later ones.
                      `regatta rollout pause` sets it.
                    nullable: true
                    type: boolean
                  request:
                    description: >-
                      A pending request from `regatta rollout`. It is removed once it has been
                      executed.
                    nullable: true
                    properties:
                      action:
                        description: "`Resume` ignores the failures so far, or retries after a rollback. `Undo` rolls back."
                        enum:
                        - Resume
                        - Undo
                        type: string
                      revision:
                        description: >-
                          The number of the latest revision. The request is discarded if a newer revision
                          exists.
                        format: int64
                        type: integer
                      to:
                        description: "For `Undo`: the revision number to roll back to."
                        format: int64
                        nullable: true
                        type: integer
                    required:
                    - action
                    - revision
                    type: object
                  revisions:
                    description: The revision history. The last entry is the current template.
                    items:
                      description: >-
                        One version of a template with its overrides, ConfigMaps and Secrets, but
                        without its replica count.
                      properties:
                        content:
                          description: >-
                            A keyed hash of the revision's content, which is stored in Secret
                            `karmada-system/revision-HASH`.
                          type: string
                        created:
                          description: The time at which the revision was first observed.
                          format: date-time
                          type: string
                        message:
                          description: A human-readable explanation of `phase`.
                          type: string
                        name:
                          description: The name by which an approval refers to the revision.
                          type: string
                        number:
                          description: The revision's increasing sequence number.
                          format: int64
                          type: integer
                        phase:
                          description: The current or final phase of the revision's rollout.
                          enum:
                          - Progressing
                          - Paused
                          - Succeeded
                          - Failed
                          - RolledBack
                          - Superseded
                          type: string
                      required:
                      - content
                      - created
                      - message
                      - name
                      - number
                      - phase
                      type: object
                    type: array
                required:
                - lastGood
                - revisions
                type: object
              rolloutStrategy:
                description: The policy's rollout strategy.
                nullable: true
                properties:
                  staged:
                    description: The settings for `Staged`.
                    nullable: true
                    properties:
                      gate:
                        default: {}
                        description: The criteria that a cluster must meet to pass.
                        properties:
                          minSuccessTime:
                            description: >-
                              The duration for which the member object must continuously meet the gate, such
                              as `5m`.
                            nullable: true
                            type: string
                          requireHealthy:
                            description: If true, the member object must be healthy as well as applied. Defaults to true.
                            nullable: true
                            type: boolean
                          requiredConditions:
                            description: Conditions that the member object's status must contain.
                            items:
                              description: A condition that a member object's status must contain.
                              properties:
                                status:
                                  description: The required status of the condition.
                                  enum:
                                  - "True"
                                  - "False"
                                  - Unknown
                                  type: string
                                type:
                                  description: The condition type.
                                  type: string
                              required:
                              - status
                              - type
                              type: object
                            type: array
                        type: object
                      onFailure:
                        default:
                          action: Pause
                        description: The action to take if a stage exceeds its `maxFailures`.
                        properties:
                          action:
                            default: Pause
                            description: |-
                              `Pause` updates no further cluster. `Continue` proceeds with the rollout. `Rollback` returns every cluster to
                              the last good revision.
                            enum:
                            - Pause
                            - Continue
                            - Rollback
                            type: string
                        type: object
                      revisionHistoryLimit:
                        description: >-
                          The number of revisions to retain, in addition to those that clusters still
                          run. Defaults to 5.
                        format: int32
                        maximum: 20.0
                        minimum: 1.0
                        nullable: true
                        type: integer
                      stages:
                        description: |-
                          Ordered groups of clusters. A cluster belongs to the first stage that matches it. Clusters that match none are
                          updated last, one at a time.
                        items:
                          description: A group of clusters that are updated together.
                          properties:
                            approval:
                              description: >-
                                If true, the stage starts only once a RolloutApproval exists for the stage and
                                the revision.
                              nullable: true
                              type: boolean
                            clusterSelector:
                              default: {}
                              description: >-
                                The stage's clusters. Omit it in the last stage to select all remaining
                                clusters.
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
                            maxConcurrency:
                              description: |-
                                The number of clusters updated concurrently: an integer, or a percentage that is rounded down but is at least 1.
                                Defaults to 1.
                              nullable: true
                              x-kubernetes-int-or-string: true
                            maxFailures:
                              description: "The number of clusters that may fail: an integer, or a percentage that is rounded down. Defaults to 0."
                              nullable: true
                              x-kubernetes-int-or-string: true
                            minSuccessTime:
                              description: Overrides the gate's `minSuccessTime`.
                              nullable: true
                              type: string
                            name:
                              description: The stage's name, used in status and approvals.
                              type: string
                            timeout:
                              description: Overrides the strategy's `timeout`.
                              nullable: true
                              type: string
                          required:
                          - name
                          type: object
                        maxItems: 32
                        type: array
                      timeout:
                        description: >-
                          The time that a cluster has to meet the gate, such as `90s` or `1h30m`.
                          Defaults to `10m`.
                        nullable: true
                        type: string
                    type: object
                  type:
                    description: "`AllAtOnce` or `Staged`. Defaults to `Staged` if `staged` is set."
                    enum:
                    - AllAtOnce
                    - Staged
                    - null
                    nullable: true
                    type: string
                type: object
              schedulePriority:
                description: The binding's priority when several bindings wait for capacity.
                nullable: true
                properties:
                  priority:
                    default: 0
                    description: Bindings with a higher value are scheduled first.
                    format: int32
                    type: integer
                type: object
              schedulerName:
                description: The scheduler that selects `clusters`.
                nullable: true
                type: string
              suspension:
                description: The operations that are suspended.
                nullable: true
                properties:
                  dispatching:
                    description: If true, writes to all clusters are suspended.
                    nullable: true
                    type: boolean
                  dispatchingOnClusters:
                    description: Suspends writes to the listed clusters.
                    nullable: true
                    properties:
                      clusterNames:
                        description: The names of the clusters.
                        items:
                          type: string
                        type: array
                    type: object
                  scheduling:
                    description: >-
                      If true, `clusters` is not rescheduled. Set this on the binding; policy edits
                      do not change it.
                    nullable: true
                    type: boolean
                type: object
              workloadAffinityGroups:
                description: The affinity and anti-affinity groups that the template belongs to.
                nullable: true
                properties:
                  affinityGroup:
                    description: The group whose workloads are scheduled to the same clusters.
                    nullable: true
                    type: string
                  antiAffinityGroup:
                    description: The group whose workloads are scheduled to different clusters.
                    nullable: true
                    type: string
                type: object
              yielding:
                description: |-
                  Pending scale-downs of clusters whose replicas move to other clusters. Each retains its previous replica count
                  until those clusters are healthy.
                items:
                  description: A reduction of a cluster's replica count that is not yet applied.
                  properties:
                    name:
                      description: The cluster's name.
                      type: string
                    replacedBy:
                      description: The clusters that receive the replicas.
                      items:
                        type: string
                      type: array
                    replicas:
                      description: The replica count to run until the scale-down.
                      format: int32
                      type: integer
                    retainData:
                      description: |-
                        If true, the replicas are retained even after those clusters are healthy, because scaling down would delete
                        their volume claims.
                      nullable: true
                      type: boolean
                  required:
                  - name
                  - replacedBy
                  - replicas
                  type: object
                type: array
            required:
            - resource
            type: object
          status:
            description: >-
              The scheduling result, and the state of the template's member object in each
              cluster.
            nullable: true
            properties:
              aggregatedStatus:
                description: >-
                  One entry per cluster, sorted by name. If the list is truncated for size,
                  entries with problems are kept first.
                items:
                  description: The state of the member object in one cluster.
                  properties:
                    applied:
                      description: True if the member object has the template's current content.
                      nullable: true
                      type: boolean
                    appliedMessage:
                      description: The reason why the member object is not applied, or receives no writes.
                      nullable: true
                      type: string
                    appliedReason:
                      description: >-
                        The category of `appliedMessage`. Programs must read this field instead of the
                        message.
                      enum:
                      - ClusterNotReady
                      - Pending
                      - Waiting
                      - StillUsed
                      - RevisionPinned
                      - Unclaimed
                      - Suspended
                      - ReportOnly
                      - Conflict
                      - OverrideFailed
                      - ImmutableField
                      - Failed
                      - null
                      nullable: true
                      type: string
                    clusterName:
                      description: The cluster's name.
                      type: string
                    drift:
                      description: >-
                        The current or most recent difference between the member object and its desired
                        state.
                      nullable: true
                      properties:
                        managers:
                          description: >-
                            The field managers that changed these fields. Kubernetes does not record the
                            manager that removes a field.
                          items:
                            type: string
                          type: array
                        paths:
                          description: JSON pointers to the first 20 fields that differ.
                          items:
                            type: string
                          type: array
                        reverted:
                          description: True if the hub's values have been restored.
                          type: boolean
                      required:
                      - paths
                      - reverted
                      type: object
                    health:
                      description: >-
                        The member object's health. `Unknown` until it is applied, and while its
                        cluster is not Ready.
                      enum:
                      - Healthy
                      - Unhealthy
                      - Unknown
                      - null
                      nullable: true
                      type: string
                    startedFor:
                      description: |-
                        For a Job or a finished Pod: the UID of the template that has run in this cluster, and is therefore never
                        started again.
                      nullable: true
                      type: string
                    status:
                      description: The member object's `status` field.
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    unconfirmedSince:
                      description: |-
                        The time at which the hub resumed after a possible restore, if the member object was applied before then and has
                        not been observed since.
                      format: date-time
                      nullable: true
                      type: string
                    unhealthySince:
                      description: "With application failover: the time since which the member object has been continuously unhealthy."
                      format: date-time
                      nullable: true
                      type: string
                  required:
                  - clusterName
                  type: object
                type: array
              conditions:
                description: |-
                  `Scheduled`: clusters were selected. `FullyApplied`: all of them have the current content. `Ready`: the member
                  object is healthy in all of them.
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
              lastScheduledTime:
                description: The time at which clusters were last selected.
                format: date-time
                nullable: true
                type: string
              observedInputs:
                description: >-
                  Identifies the versions of the template and its overrides that this status
                  reflects. `regatta wait` reads it.
                nullable: true
                type: string
              schedulerObservedGeneration:
                description: The binding's generation that was last scheduled.
                format: int64
                nullable: true
                type: integer
              schedulerObservingAffinityName:
                description: The entry of `clusterAffinities` in use.
                nullable: true
                type: string
              stillUsedIn:
                description: >-
                  The clusters of `spec.retiring` from which the member object is not deleted,
                  because a workload there uses it.
                items:
                  type: string
                type: array
              totals:
                description: Counts over all clusters, exact even if `aggregatedStatus` is truncated.
                nullable: true
                properties:
                  applied:
                    description: The number of target clusters that have the current content.
                    format: int64
                    type: integer
                  clusters:
                    description: The number of target clusters.
                    format: int64
                    type: integer
                  healthy:
                    description: The number of target clusters in which the member object is healthy.
                    format: int64
                    type: integer
                  readyReplicas:
                    description: The total count of ready pods.
                    format: int64
                    nullable: true
                    type: integer
                  replicas:
                    description: The total pod count, for kinds that report one.
                    format: int64
                    nullable: true
                    type: integer
                required:
                - applied
                - clusters
                - healthy
                type: object
            type: object
        required:
        - spec
        title: ClusterResourceBinding
        type: object
    served: true
    storage: true
    subresources:
      status: {}
