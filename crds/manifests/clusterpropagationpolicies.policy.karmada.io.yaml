apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: clusterpropagationpolicies.policy.karmada.io
spec:
  group: policy.karmada.io
  names:
    categories:
    - karmada-io
    kind: ClusterPropagationPolicy
    plural: clusterpropagationpolicies
    shortNames:
    - cpp
    singular: clusterpropagationpolicy
  scope: Cluster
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
        description: Sends objects of any namespace, or of none, to member clusters.
        properties:
          spec:
            description: Which templates the policy claims, where they go, and how they are delivered.
            properties:
              activationPreference:
                description: "`Lazy` holds back this policy's creation and edits from each template until that template next changes."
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
                  When a member already has an object of that name: `Abort` leaves it alone, `Overwrite` adopts it, and
                  `AdoptIfIdentical` does so only if nothing in it would change.
                enum:
                - Abort
                - AdoptIfIdentical
                - Overwrite
                type: string
              dataReclaimPolicy:
                description: |-
                  What happens to a volume claim, volume or snapshot, or to an object that owns one, in a cluster where it is no
                  longer needed: `Retain` (the default) keeps it until its template is deleted; `Delete` deletes it with its data.
                enum:
                - Retain
                - Delete
                - null
                nullable: true
                type: string
              dependentOverrides:
                description: >-
                  Override policies, of this policy's own scope, that must exist before anything
                  is sent.
                items:
                  type: string
                type: array
              driftPolicy:
                description: What happens when a member changes a copy. By default that is reverted.
                nullable: true
                properties:
                  ignoredPaths:
                    description: >-
                      JSON pointers to fields that are set at creation, and are the member's from
                      then on.
                    items:
                      type: string
                    maxItems: 64
                    type: array
                  mode:
                    default: Revert
                    description: "`Revert` puts them back. `Hold` leaves them until the hub's next change. `ReportOnly` writes no copy at all."
                    enum:
                    - Revert
                    - Hold
                    - ReportOnly
                    type: string
                type: object
              failover:
                description: When and how workloads leave a cluster in trouble.
                nullable: true
                properties:
                  application:
                    description: Move a workload that stays unhealthy in a cluster.
                    nullable: true
                    properties:
                      decisionConditions:
                        description: When a workload counts as failed.
                        properties:
                          tolerationSeconds:
                            default: 300
                            description: How long it may stay unhealthy.
                            format: int32
                            type: integer
                        type: object
                      gracePeriodSeconds:
                        description: >-
                          How long a copy with no ready pod waits for a healthy replacement under
                          `Gracefully`; 600 by default.
                        format: int32
                        nullable: true
                        type: integer
                      purgeMode:
                        default: Gracefully
                        description: "When the failed copy goes: `Gracefully` after its replacement is healthy, `Directly` before, or `Never`."
                        enum:
                        - Directly
                        - Gracefully
                        - Never
                        - Immediately
                        - Graciously
                        type: string
                      statePreservation:
                        description: Status values to hand to the replacement.
                        nullable: true
                        properties:
                          rules:
                            description: One rule for each value.
                            items:
                              description: Turns a status value of the old copy into a label on the new one.
                              properties:
                                aliasLabelName:
                                  description: The label's key.
                                  type: string
                                jsonPath:
                                  description: Where the value is in the old copy's status, such as `{.checkpoint.id}`.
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
                    description: How workloads leave a cluster with a `NoExecute` taint.
                    nullable: true
                    properties:
                      purgeMode:
                        default: Gracefully
                        description: "When the old copy goes: `Gracefully` after its replacement is healthy, or `Directly` before."
                        enum:
                        - Directly
                        - Gracefully
                        type: string
                      statePreservation:
                        description: Status values to hand to the replacement.
                        nullable: true
                        properties:
                          rules:
                            description: One rule for each value.
                            items:
                              description: Turns a status value of the old copy into a label on the new one.
                              properties:
                                aliasLabelName:
                                  description: The label's key.
                                  type: string
                                jsonPath:
                                  description: Where the value is in the old copy's status, such as `{.checkpoint.id}`.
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
                description: Which clusters get a copy. Leave it out to use all.
                properties:
                  clusterAffinities:
                    description: Groups of clusters to try in order, instead of `clusterAffinity`.
                    items:
                      description: One group of clusters to try.
                      properties:
                        affinityName:
                          description: What status and messages call this set.
                          maxLength: 32
                          minLength: 1
                          type: string
                        clusterNames:
                          description: Only these clusters.
                          items:
                            type: string
                          type: array
                        exclude:
                          description: Never these clusters.
                          items:
                            type: string
                          type: array
                        fieldSelector:
                          description: Only clusters with a matching provider, region or zone.
                          nullable: true
                          properties:
                            matchExpressions:
                              description: Tests that must all hold. Only `In` and `NotIn` are allowed.
                              items:
                                description: A test on one label or field.
                                properties:
                                  key:
                                    description: The label or field to look at.
                                    type: string
                                  operator:
                                    description: "`In` or `NotIn`; for labels also `Exists` or `DoesNotExist`."
                                    type: string
                                  values:
                                    description: What `In` and `NotIn` compare with.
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
                          description: Only clusters with matching labels.
                          nullable: true
                          properties:
                            matchExpressions:
                              description: Further tests, one label each.
                              items:
                                description: A test on one label or field.
                                properties:
                                  key:
                                    description: The label or field to look at.
                                    type: string
                                  operator:
                                    description: "`In` or `NotIn`; for labels also `Exists` or `DoesNotExist`."
                                    type: string
                                  values:
                                    description: What `In` and `NotIn` compare with.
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
                          description: Sets that take the replicas this group has no room for, in order.
                          items:
                            description: A set of clusters with a name.
                            properties:
                              affinityName:
                                description: What status and messages call this set.
                                maxLength: 32
                                minLength: 1
                                type: string
                              clusterNames:
                                description: Only these clusters.
                                items:
                                  type: string
                                type: array
                              exclude:
                                description: Never these clusters.
                                items:
                                  type: string
                                type: array
                              fieldSelector:
                                description: Only clusters with a matching provider, region or zone.
                                nullable: true
                                properties:
                                  matchExpressions:
                                    description: Tests that must all hold. Only `In` and `NotIn` are allowed.
                                    items:
                                      description: A test on one label or field.
                                      properties:
                                        key:
                                          description: The label or field to look at.
                                          type: string
                                        operator:
                                          description: "`In` or `NotIn`; for labels also `Exists` or `DoesNotExist`."
                                          type: string
                                        values:
                                          description: What `In` and `NotIn` compare with.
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
                                description: Only clusters with matching labels.
                                nullable: true
                                properties:
                                  matchExpressions:
                                    description: Further tests, one label each.
                                    items:
                                      description: A test on one label or field.
                                      properties:
                                        key:
                                          description: The label or field to look at.
                                          type: string
                                        operator:
                                          description: "`In` or `NotIn`; for labels also `Exists` or `DoesNotExist`."
                                          type: string
                                        values:
                                          description: What `In` and `NotIn` compare with.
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
                    description: The clusters to use. Leave it out to use all.
                    nullable: true
                    properties:
                      clusterNames:
                        description: Only these clusters.
                        items:
                          type: string
                        type: array
                      exclude:
                        description: Never these clusters.
                        items:
                          type: string
                        type: array
                      fieldSelector:
                        description: Only clusters with a matching provider, region or zone.
                        nullable: true
                        properties:
                          matchExpressions:
                            description: Tests that must all hold. Only `In` and `NotIn` are allowed.
                            items:
                              description: A test on one label or field.
                              properties:
                                key:
                                  description: The label or field to look at.
                                  type: string
                                operator:
                                  description: "`In` or `NotIn`; for labels also `Exists` or `DoesNotExist`."
                                  type: string
                                values:
                                  description: What `In` and `NotIn` compare with.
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
                        description: Only clusters with matching labels.
                        nullable: true
                        properties:
                          matchExpressions:
                            description: Further tests, one label each.
                            items:
                              description: A test on one label or field.
                              properties:
                                key:
                                  description: The label or field to look at.
                                  type: string
                                operator:
                                  description: "`In` or `NotIn`; for labels also `Exists` or `DoesNotExist`."
                                  type: string
                                values:
                                  description: What `In` and `NotIn` compare with.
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
                    description: The cluster taints that do not keep these templates away.
                    items:
                      description: Permission to use clusters that carry a taint.
                      properties:
                        effect:
                          description: The taint's effect. Leave it out to tolerate all effects.
                          nullable: true
                          type: string
                        key:
                          description: The taint's key. Leave it out, with operator `Exists`, to tolerate all keys.
                          nullable: true
                          type: string
                        operator:
                          description: "`Equal` (the default) compares `value`; `Exists` accepts any value."
                          nullable: true
                          type: string
                        tolerationSeconds:
                          description: How long copies may stay under a `NoExecute` taint. Leave it out for ever.
                          format: int64
                          nullable: true
                          type: integer
                        value:
                          description: The value that the taint must have under `Equal`.
                          nullable: true
                          type: string
                      type: object
                    type: array
                  replicaScheduling:
                    description: >-
                      Whether each cluster runs all replicas or a share. Leave it out to run all in
                      each.
                    nullable: true
                    properties:
                      replicaDivisionPreference:
                        description: "For `Divided`: `Weighted` (the default) shares by weight; `Aggregated` uses few clusters."
                        enum:
                        - Aggregated
                        - Weighted
                        - null
                        nullable: true
                        type: string
                      replicaSchedulingType:
                        default: Divided
                        description: "`Duplicated` runs all replicas in each cluster. `Divided` shares them out."
                        enum:
                        - Duplicated
                        - Divided
                        type: string
                      weightPreference:
                        description: "For `Weighted`: where the weights come from. They are equal if this is left out."
                        nullable: true
                        properties:
                          dynamicWeight:
                            description: "`AvailableReplicas` weighs each cluster by its free room, and wins over fixed weights."
                            enum:
                            - AvailableReplicas
                            - null
                            nullable: true
                            type: string
                          staticWeightList:
                            description: Fixed weights. A cluster that no entry covers gets no replicas.
                            items:
                              description: A fixed weight for some clusters.
                              properties:
                                targetCluster:
                                  description: The clusters that each have this weight.
                                  properties:
                                    clusterNames:
                                      description: Only these clusters.
                                      items:
                                        type: string
                                      type: array
                                    exclude:
                                      description: Never these clusters.
                                      items:
                                        type: string
                                      type: array
                                    fieldSelector:
                                      description: Only clusters with a matching provider, region or zone.
                                      nullable: true
                                      properties:
                                        matchExpressions:
                                          description: Tests that must all hold. Only `In` and `NotIn` are allowed.
                                          items:
                                            description: A test on one label or field.
                                            properties:
                                              key:
                                                description: The label or field to look at.
                                                type: string
                                              operator:
                                                description: "`In` or `NotIn`; for labels also `Exists` or `DoesNotExist`."
                                                type: string
                                              values:
                                                description: What `In` and `NotIn` compare with.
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
                                      description: Only clusters with matching labels.
                                      nullable: true
                                      properties:
                                        matchExpressions:
                                          description: Further tests, one label each.
                                          items:
                                            description: A test on one label or field.
                                            properties:
                                              key:
                                                description: The label or field to look at.
                                                type: string
                                              operator:
                                                description: "`In` or `NotIn`; for labels also `Exists` or `DoesNotExist`."
                                                type: string
                                              values:
                                                description: What `In` and `NotIn` compare with.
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
                                  description: The weight, 1 or more.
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
                    description: Bounds on how many clusters, regions, zones or providers are used.
                    items:
                      description: Bounds on the number of groups that a template is spread over.
                      properties:
                        maxGroups:
                          description: Use at most this many groups. Leave it out for no limit.
                          format: int64
                          nullable: true
                          type: integer
                        minGroups:
                          description: Use at least this many groups; 1 by default.
                          format: int64
                          nullable: true
                          type: integer
                        spreadByField:
                          description: Group clusters by this field. It is `cluster` unless `spreadByLabel` is given.
                          enum:
                          - cluster
                          - region
                          - zone
                          - provider
                          - null
                          nullable: true
                          type: string
                        spreadByLabel:
                          description: Group clusters by the value of this label.
                          nullable: true
                          type: string
                      type: object
                    type: array
                  whenNoClusterFits:
                    description: "What happens to running copies when no cluster qualifies: `Keep` (the default) or `Remove`."
                    enum:
                    - Keep
                    - Remove
                    - null
                    nullable: true
                    type: string
                  workloadAffinity:
                    description: Keeps related workloads together or apart.
                    nullable: true
                    properties:
                      affinity:
                        description: Workloads of one group share their clusters.
                        nullable: true
                        properties:
                          groupByLabelKey:
                            description: Workloads with the same value of this label form a group.
                            type: string
                        required:
                        - groupByLabelKey
                        type: object
                      antiAffinity:
                        description: Workloads of one group share no cluster.
                        nullable: true
                        properties:
                          groupByLabelKey:
                            description: Workloads with the same value of this label form a group.
                            type: string
                        required:
                        - groupByLabelKey
                        type: object
                    type: object
                type: object
              preemption:
                default: Never
                description: "`Always` takes templates from policies of lower priority. Every selector then needs a `name`."
                enum:
                - Always
                - Never
                type: string
              preserveResourcesOnDeletion:
                description: Leave copies running, no longer managed, where they would otherwise be deleted.
                nullable: true
                type: boolean
              priority:
                default: 0
                description: Among policies that match an unclaimed template, the highest wins.
                format: int32
                type: integer
              propagateDeps:
                description: >-
                  Also send the ConfigMaps, Secrets, ServiceAccounts and volume claims that a
                  template uses.
                nullable: true
                type: boolean
              replicaStatus:
                description: |-
                  How a workload's replica counts show on the hub: `Summed` over its clusters, or `Scaled` to the template's own
                  count. Without this, what Helm or Flux manage is scaled down but never up, and the rest is `Summed`.
                enum:
                - Summed
                - Scaled
                - null
                nullable: true
                type: string
              resourceSelectors:
                description: The templates to claim. Matching one selector is enough.
                items:
                  description: Picks templates.
                  properties:
                    apiVersion:
                      description: >-
                        The API version, such as `apps/v1`. Copies are written in this version. `*` is
                        the preferred one of any group.
                      type: string
                    exclude:
                      description: >-
                        Objects that this selector does not pick after all. Matching one entry is
                        enough.
                      items:
                        description: Some objects. One is among them if it passes every part that is given.
                        properties:
                          apiVersion:
                            description: Those of this API group, written as an API version such as `apps/v1`.
                            nullable: true
                            type: string
                          kind:
                            description: Those of this kind.
                            nullable: true
                            type: string
                          labelSelector:
                            description: Those with matching labels.
                            nullable: true
                            properties:
                              matchExpressions:
                                description: Further tests, one label each.
                                items:
                                  description: A test on one label or field.
                                  properties:
                                    key:
                                      description: The label or field to look at.
                                      type: string
                                    operator:
                                      description: "`In` or `NotIn`; for labels also `Exists` or `DoesNotExist`."
                                      type: string
                                    values:
                                      description: What `In` and `NotIn` compare with.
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
                            description: Those of this name.
                            nullable: true
                            type: string
                          namespace:
                            description: Those in this namespace.
                            nullable: true
                            type: string
                        type: object
                      type: array
                    kind:
                      description: >-
                        The kind, such as `Deployment`. `*` is every namespaced kind, less what each
                        cluster makes for itself.
                      type: string
                    labelSelector:
                      description: Only objects with matching labels.
                      nullable: true
                      properties:
                        matchExpressions:
                          description: Further tests, one label each.
                          items:
                            description: A test on one label or field.
                            properties:
                              key:
                                description: The label or field to look at.
                                type: string
                              operator:
                                description: "`In` or `NotIn`; for labels also `Exists` or `DoesNotExist`."
                                type: string
                              values:
                                description: What `In` and `NotIn` compare with.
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
                      description: Only the object of this name. `labelSelector` is then not looked at.
                      nullable: true
                      type: string
                    namespace:
                      description: Only this namespace. In a namespaced policy it is always the policy's own.
                      nullable: true
                      type: string
                  required:
                  - apiVersion
                  - kind
                  type: object
                minItems: 1
                type: array
              rolloutStrategy:
                description: Sends changes to the clusters in stages, instead of to all at once.
                nullable: true
                properties:
                  staged:
                    description: The settings for `Staged`.
                    nullable: true
                    properties:
                      gate:
                        default: {}
                        description: What a cluster must show to pass.
                        properties:
                          minSuccessTime:
                            description: How long it must meet the gate without a break, such as `5m`.
                            nullable: true
                            type: string
                          requireHealthy:
                            description: It must be healthy, not only applied. The default is true.
                            nullable: true
                            type: boolean
                          requiredConditions:
                            description: Conditions that its status must have.
                            items:
                              description: A condition in a copy's status.
                              properties:
                                status:
                                  description: The status that it must have.
                                  enum:
                                  - "True"
                                  - "False"
                                  - Unknown
                                  type: string
                                type:
                                  description: Its type.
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
                        description: What happens when more clusters of a stage fail than it allows.
                        properties:
                          action:
                            default: Pause
                            description: "`Pause` starts no further cluster. `Continue` goes on. `Rollback` returns every cluster to the last good revision."
                            enum:
                            - Pause
                            - Continue
                            - Rollback
                            type: string
                        type: object
                      revisionHistoryLimit:
                        description: >-
                          How many revisions are kept, apart from those that clusters still have. The
                          default is 5.
                        format: int32
                        maximum: 20.0
                        minimum: 1.0
                        nullable: true
                        type: integer
                      stages:
                        description: >-
                          Groups of clusters, in order. A cluster is in the first that matches; those in
                          none go last, one at a time.
                        items:
                          description: Some clusters that are updated together.
                          properties:
                            approval:
                              description: >-
                                The stage starts only when there is a RolloutApproval for it and for this
                                revision.
                              nullable: true
                              type: boolean
                            clusterSelector:
                              default: {}
                              description: Its clusters. Leave it out, in the last stage, for all the rest.
                              properties:
                                clusterNames:
                                  description: Only these clusters.
                                  items:
                                    type: string
                                  type: array
                                exclude:
                                  description: Never these clusters.
                                  items:
                                    type: string
                                  type: array
                                fieldSelector:
                                  description: Only clusters with a matching provider, region or zone.
                                  nullable: true
                                  properties:
                                    matchExpressions:
                                      description: Tests that must all hold. Only `In` and `NotIn` are allowed.
                                      items:
                                        description: A test on one label or field.
                                        properties:
                                          key:
                                            description: The label or field to look at.
                                            type: string
                                          operator:
                                            description: "`In` or `NotIn`; for labels also `Exists` or `DoesNotExist`."
                                            type: string
                                          values:
                                            description: What `In` and `NotIn` compare with.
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
                                  description: Only clusters with matching labels.
                                  nullable: true
                                  properties:
                                    matchExpressions:
                                      description: Further tests, one label each.
                                      items:
                                        description: A test on one label or field.
                                        properties:
                                          key:
                                            description: The label or field to look at.
                                            type: string
                                          operator:
                                            description: "`In` or `NotIn`; for labels also `Exists` or `DoesNotExist`."
                                            type: string
                                          values:
                                            description: What `In` and `NotIn` compare with.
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
                              description: "How many of them are updated at a time: a number, or a percentage that is rounded down to at least 1. The default is 1."
                              nullable: true
                              x-kubernetes-int-or-string: true
                            maxFailures:
                              description: "How many of them may fail: a number, or a percentage that is rounded down. The default is 0."
                              nullable: true
                              x-kubernetes-int-or-string: true
                            minSuccessTime:
                              description: Replaces the gate's `minSuccessTime`.
                              nullable: true
                              type: string
                            name:
                              description: Its name in status and approvals.
                              type: string
                            timeout:
                              description: Replaces the strategy's `timeout`.
                              nullable: true
                              type: string
                          required:
                          - name
                          type: object
                        maxItems: 32
                        type: array
                      timeout:
                        description: >-
                          How long a cluster may take to meet the gate, such as `90s` or `1h30m`. The
                          default is `10m`.
                        nullable: true
                        type: string
                    type: object
                  type:
                    description: "`AllAtOnce` or `Staged`. Without this it is `Staged` if `staged` is given."
                    enum:
                    - AllAtOnce
                    - Staged
                    - null
                    nullable: true
                    type: string
                type: object
              schedulePriority:
                description: Which workloads get room first, when several wait for it.
                nullable: true
                properties:
                  priorityClassName:
                    description: That object's name.
                    type: string
                  priorityClassSource:
                    description: The kind of object that holds the priority.
                    enum:
                    - KubePriorityClass
                    type: string
                required:
                - priorityClassName
                - priorityClassSource
                type: object
              schedulerName:
                default: default-scheduler
                description: The scheduler that picks the clusters. It cannot be changed.
                type: string
              suspension:
                description: Stops writes to members. Deleting the template still deletes its copies.
                nullable: true
                properties:
                  dispatching:
                    description: Stop writes to every cluster.
                    nullable: true
                    type: boolean
                  dispatchingOnClusters:
                    description: Stop writes to some clusters.
                    nullable: true
                    properties:
                      clusterNames:
                        description: Their names.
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
            description: How far the policy's templates have got.
            nullable: true
            properties:
              applied:
                description: Of those, the ones whose current content is in all their clusters.
                format: int64
                nullable: true
                type: integer
              conditions:
                description: |-
                  `Ready` holds when every claimed template is healthy; otherwise it names what is in the way. `Stalled` holds
                  when that will not pass by itself.
                items:
                  description: One fact about an object, with its cause.
                  properties:
                    lastTransitionTime:
                      description: When `status` last changed.
                      format: date-time
                      type: string
                    message:
                      description: The cause in a sentence, for people.
                      maxLength: 32768
                      type: string
                    observedGeneration:
                      description: The object's generation that this was worked out for.
                      format: int64
                      minimum: 0.0
                      nullable: true
                      type: integer
                    reason:
                      description: The cause as one word, for programs.
                      maxLength: 1024
                      type: string
                    status:
                      description: Whether it holds.
                      enum:
                      - "True"
                      - "False"
                      - Unknown
                      type: string
                    type:
                      description: Which fact this is, such as `Ready`.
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
                description: Of those, the ones that are healthy in all their clusters.
                format: int64
                nullable: true
                type: integer
              matched:
                description: Templates that this policy has claimed.
                format: int64
                nullable: true
                type: integer
              observedGeneration:
                description: The policy's generation that these counts are for.
                format: int64
                nullable: true
                type: integer
            type: object
        required:
        - spec
        title: ClusterPropagationPolicy
        type: object
    served: true
    storage: true
    subresources:
      status: {}
