apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: resourceinterpretercustomizations.config.karmada.io
spec:
  group: config.karmada.io
  names:
    categories:
    - karmada-io
    kind: ResourceInterpreterCustomization
    plural: resourceinterpretercustomizations
    shortNames:
    - ric
    singular: resourceinterpretercustomization
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.target.apiVersion
      name: Target-API-Version
      type: string
    - jsonPath: .spec.target.kind
      name: Target-Kind
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: >-
          Lua scripts that interpret one kind. They take precedence over webhooks and the
          built-in interpreters.
        properties:
          spec:
            description: A kind, and the scripts that interpret it.
            properties:
              customizations:
                description: The scripts. Each is optional.
                properties:
                  componentResource:
                    description: "`GetComponents(template)` returns the components of a workload that has several pod templates."
                    nullable: true
                    properties:
                      luaScript:
                        description: The script's source code, in Lua 5.1.
                        type: string
                    required:
                    - luaScript
                    type: object
                  dependencyInterpretation:
                    description: "`GetDependencies(template)` returns the objects that `propagateDeps` propagates with the template."
                    nullable: true
                    properties:
                      luaScript:
                        description: The script's source code, in Lua 5.1.
                        type: string
                    required:
                    - luaScript
                    type: object
                  healthInterpretation:
                    description: "`InterpretHealth(observed)` returns true if a member object is healthy."
                    nullable: true
                    properties:
                      luaScript:
                        description: The script's source code, in Lua 5.1.
                        type: string
                    required:
                    - luaScript
                    type: object
                  replicaResource:
                    description: "`GetReplicas(template)` returns the replica count and, optionally, the requirements of one replica."
                    nullable: true
                    properties:
                      luaScript:
                        description: The script's source code, in Lua 5.1.
                        type: string
                    required:
                    - luaScript
                    type: object
                  replicaRevision:
                    description: "`ReviseReplica(template, count)` returns the object with that replica count."
                    nullable: true
                    properties:
                      luaScript:
                        description: The script's source code, in Lua 5.1.
                        type: string
                    required:
                    - luaScript
                    type: object
                  retention:
                    description: "`Retain(desired, observed)` returns `desired` with the values to retain from the member object."
                    nullable: true
                    properties:
                      luaScript:
                        description: The script's source code, in Lua 5.1.
                        type: string
                    required:
                    - luaScript
                    type: object
                  statusAggregation:
                    description: "`AggregateStatus(template, items)` returns the template with its aggregated status."
                    nullable: true
                    properties:
                      luaScript:
                        description: The script's source code, in Lua 5.1.
                        type: string
                    required:
                    - luaScript
                    type: object
                  statusReflection:
                    description: "`ReflectStatus(observed)` returns the part of a member object's status to record in the binding."
                    nullable: true
                    properties:
                      luaScript:
                        description: The script's source code, in Lua 5.1.
                        type: string
                    required:
                    - luaScript
                    type: object
                type: object
              target:
                description: The kind that the scripts apply to.
                properties:
                  apiVersion:
                    description: The kind's API version, such as `example.com/v1`.
                    type: string
                  kind:
                    description: The kind's name, such as `Widget`.
                    type: string
                required:
                - apiVersion
                - kind
                type: object
            required:
            - customizations
            - target
            type: object
        required:
        - spec
        title: ResourceInterpreterCustomization
        type: object
    served: true
    storage: true
