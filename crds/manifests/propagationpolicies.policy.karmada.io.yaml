apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: propagationpolicies.policy.karmada.io
spec:
  group: policy.karmada.io
  names:
    categories:
    - karmada-io
    kind: PropagationPolicy
    plural: propagationpolicies
    shortNames:
    - pp
    singular: propagationpolicy
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.conflictResolution
      name: Conflict-Resolution
      type: string
    - jsonPath: .spec.priority
      name: Priority
      type: string
    - jsonPath: .status.matched
      name: Matched
      type: integer
    - jsonPath: .status.applied
      name: Applied
      type: integer
    - jsonPath: .status.healthy
      name: Healthy
      type: integer
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: Propagates objects in its namespace to member clusters.
        properties:
          spec:
            description: >-
              The templates that the policy claims, their placement, and their propagation
              settings.
            properties:
              activationPreference:
                description: |-
                  `Lazy` defers the effect of creating or editing this policy, for each template, until that template next
                  changes.
                enum:
                - Lazy
                - null
                nullable: true
                type: string
              association:
                description: Has no effect. Use `propagateDeps`.
                nullable: true
                type: boolean
              conflictResolution:
                default: Abort
                description: |-
                  The action to take if a member cluster already has an object with the same name: `Abort` does not modify it,
                  `Overwrite` adopts it, and `AdoptIfIdentical` adopts it only if no field would change.
                enum:
                - Abort
                - AdoptIfIdentical
                - Overwrite
                type: string
              dataReclaimPolicy:
                description: |-
                  The action on a volume claim, volume or snapshot, or an object that owns one, in a cluster where it is no longer
                  needed: `Retain` (the default) retains it until its template is deleted; `Delete` deletes it with its data.
                enum:
                - Retain
                - Delete
                - null
                nullable: true
                type: string
              dependentOverrides:
                description: >-
                  The names of override policies, in this policy's scope, that must exist before
                  anything is propagated.
                items:
                  type: string
                type: array
              driftPolicy:
                description: >-
                  How changes that are made to a member object in its cluster are handled. By
                  default they are reverted.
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
              failover:
                description: The triggers and behaviour of failover to other clusters.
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
              placement:
                default: {}
                description: The rules that select target clusters. Omit it to select all.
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
              preemption:
                default: Never
                description: "`Always` preempts templates from policies with a lower priority. Every selector then requires a `name`."
                enum:
                - Always
                - Never
                type: string
              preserveResourcesOnDeletion:
                description: "If true, member objects are released instead of deleted: they keep running, and are no longer managed."
                nullable: true
                type: boolean
              priority:
                default: 0
                description: >-
                  Of the policies that match an unclaimed template, the one with the highest
                  priority claims it.
                format: int32
                type: integer
              propagateDeps:
                description: >-
                  If true, the ConfigMaps, Secrets, ServiceAccounts and volume claims that a
                  template uses are also propagated.
                nullable: true
                type: boolean
              replicaStatus:
                description: |-
                  How replica counts are aggregated into a template's status: `Summed` over its clusters, or `Scaled` to the
                  template's own count. By default, the counts of templates managed by Helm or Flux are scaled down but never up,
                  and all others are `Summed`.
                enum:
                - Summed
                - Scaled
                - null
                nullable: true
                type: string
              resourceSelectors:
                description: The templates to claim. A template is selected if any selector matches.
                items:
                  description: A selector for templates.
                  properties:
                    apiVersion:
                      description: |-
                        The API version, such as `apps/v1`, in which member objects are written. `*` matches the preferred version of
                        every group.
                      type: string
                    exclude:
                      description: >-
                        Objects to exclude from this selector. An object is excluded if any entry
                        matches.
                      items:
                        description: A selector for objects to exclude. An object must match every field that is set.
                        properties:
                          apiVersion:
                            description: Matches objects in the API group of this API version, such as `apps/v1`.
                            nullable: true
                            type: string
                          kind:
                            description: Matches objects of this kind.
                            nullable: true
                            type: string
                          labelSelector:
                            description: Matches objects with these labels.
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
                          name:
                            description: Matches objects with this name.
                            nullable: true
                            type: string
                          namespace:
                            description: Matches objects in this namespace.
                            nullable: true
                            type: string
                        type: object
                      type: array
                    kind:
                      description: |-
                        The kind, such as `Deployment`. `*` matches every namespaced kind, except objects that each cluster generates
                        itself.
                      type: string
                    labelSelector:
                      description: Restricts the selector to objects with matching labels.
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
                    name:
                      description: >-
                        Restricts the selector to the object with this name. `labelSelector` is then
                        ignored.
                      nullable: true
                      type: string
                    namespace:
                      description: >-
                        Restricts the selector to this namespace. In a namespaced policy it is always
                        the policy's namespace.
                      nullable: true
                      type: string
                  required:
                  - apiVersion
                  - kind
                  type: object
                minItems: 1
                type: array
              rolloutStrategy:
                description: Rolls out changes to the clusters in stages, instead of to all at once.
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
                description: The scheduling priority, which orders workloads that wait for capacity.
                nullable: true
                properties:
                  priorityClassName:
                    description: The name of that object.
                    type: string
                  priorityClassSource:
                    description: The kind of object that defines the priority.
                    enum:
                    - KubePriorityClass
                    type: string
                required:
                - priorityClassName
                - priorityClassSource
                type: object
              schedulerName:
                default: default-scheduler
                description: The scheduler that selects the clusters. Immutable.
                type: string
              suspension:
                description: >-
                  Suspends writes to member clusters. Deleting the template still deletes its
                  member objects.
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
                type: object
            required:
            - resourceSelectors
            type: object
          status:
            default:
              observedGeneration: -1
            description: The propagation progress of the policy's templates.
            nullable: true
            properties:
              applied:
                description: >-
                  The number of claimed templates whose current content is applied in all of
                  their clusters.
                format: int64
                nullable: true
                type: integer
              conditions:
                description: |-
                  `Ready` is True if every claimed template is healthy; otherwise its message names the blockers. `Stalled` is
                  True if they will not resolve without intervention.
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
              healthy:
                description: The number of applied templates that are healthy in all of their clusters.
                format: int64
                nullable: true
                type: integer
              matched:
                description: The number of templates that this policy has claimed.
                format: int64
                nullable: true
                type: integer
              observedGeneration:
                description: The policy's generation that these counts reflect.
                format: int64
                nullable: true
                type: integer
            type: object
        required:
        - spec
        title: PropagationPolicy
        type: object
    served: true
    storage: true
    subresources:
      status: {}
