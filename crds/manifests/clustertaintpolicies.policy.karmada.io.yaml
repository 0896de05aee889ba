apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: clustertaintpolicies.policy.karmada.io
spec:
  group: policy.karmada.io
  names:
    kind: ClusterTaintPolicy
    plural: clustertaintpolicies
    singular: clustertaintpolicy
  scope: Cluster
  versions:
  - name: v1alpha1
    schema:
      openAPIV3Schema:
        description: >-
          Taints clusters based on their conditions, such as for failover. Deleting it
          does not remove its taints.
        properties:
          spec:
            description: >-
              The taints, the clusters that they apply to, and the conditions that add and
              remove them.
            properties:
              addOnConditions:
                description: >-
                  The taints are added when all of these requirements are met. An empty list is
                  never met.
                items:
                  description: >-
                    A requirement on one of a cluster's conditions. It is not met if the cluster
                    lacks the condition.
                  properties:
                    conditionType:
                      description: The condition type, such as `Ready`.
                      type: string
                    operator:
                      description: "`In` or `NotIn`: whether the condition's status must be in `statusValues`."
                      enum:
                      - In
                      - NotIn
                      type: string
                    statusValues:
                      description: One or more of `True`, `False` and `Unknown`.
                      items:
                        enum:
                        - "True"
                        - "False"
                        - Unknown
                        type: string
                      minItems: 1
                      type: array
                  required:
                  - conditionType
                  - operator
                  - statusValues
                  type: object
                type: array
              removeOnConditions:
                description: >-
                  The taints are removed when all of these requirements are met. An empty list is
                  never met.
                items:
                  description: >-
                    A requirement on one of a cluster's conditions. It is not met if the cluster
                    lacks the condition.
                  properties:
                    conditionType:
                      description: The condition type, such as `Ready`.
                      type: string
                    operator:
                      description: "`In` or `NotIn`: whether the condition's status must be in `statusValues`."
                      enum:
                      - In
                      - NotIn
                      type: string
                    statusValues:
                      description: One or more of `True`, `False` and `Unknown`.
                      items:
                        enum:
                        - "True"
                        - "False"
                        - Unknown
                        type: string
                      minItems: 1
                      type: array
                  required:
                  - conditionType
                  - operator
                  - statusValues
                  type: object
                type: array
              taints:
                description: >-
                  The taints to add or remove. An existing taint with the same key and effect
                  retains its value.
                items:
                  description: A taint to add or remove.
                  properties:
                    effect:
                      description: "`NoSchedule` or `NoExecute`."
                      enum:
                      - NoSchedule
                      - NoExecute
                      - PreferNoSchedule
                      type: string
                    key:
                      description: The taint's key.
                      type: string
                    value:
                      description: The taint's value.
                      nullable: true
                      type: string
                  required:
                  - effect
                  - key
                  type: object
                minItems: 1
                type: array
              targetClusters:
                description: The clusters that the policy applies to. Omit it to select all.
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
            required:
            - taints
            type: object
        required:
        - spec
        title: ClusterTaintPolicy
        type: object
    served: true
    storage: true
