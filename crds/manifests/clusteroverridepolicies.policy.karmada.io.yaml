apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: clusteroverridepolicies.policy.karmada.io
spec:
  group: policy.karmada.io
  names:
    categories:
    - karmada-io
    kind: ClusterOverridePolicy
    plural: clusteroverridepolicies
    shortNames:
    - cop
    singular: clusteroverridepolicy
  scope: Cluster
  versions:
  - name: v1alpha1
    schema:
      openAPIV3Schema:
        description: >-
          Modifies, per cluster, the member objects of cluster-scoped templates and of
          templates in any namespace.
        properties:
          spec:
            description: >-
              The templates to modify, the clusters in which to modify them, and the
              modifications.
            properties:
              overrideRules:
                description: >-
                  The override rules. Every rule that matches a cluster is applied for that
                  cluster, in this order.
                items:
                  description: Overriders for a set of clusters.
                  properties:
                    overriders:
                      description: The modifications to apply.
                      properties:
                        annotationsOverrider:
                          description: Modifies the object's `metadata.annotations`.
                          items:
                            description: A modification of labels or annotations.
                            properties:
                              operator:
                                description: "`add` sets each key, `replace` sets only existing keys, `remove` removes the keys regardless of their values."
                                enum:
                                - add
                                - remove
                                - replace
                                type: string
                              value:
                                additionalProperties:
                                  type: string
                                description: The keys and their values.
                                type: object
                            required:
                            - operator
                            - value
                            type: object
                          type: array
                        argsOverrider:
                          description: Modifies a container's `args`.
                          items:
                            description: A modification of a container's `command` or `args`.
                            properties:
                              containerName:
                                description: The container's name. An object without this container is not modified.
                                type: string
                              operator:
                                description: "`add` appends the items of `value`; `remove` removes every item that equals one of them."
                                enum:
                                - add
                                - remove
                                type: string
                              value:
                                description: The items to add or remove.
                                items:
                                  type: string
                                type: array
                            required:
                            - containerName
                            - operator
                            type: object
                          type: array
                        commandOverrider:
                          description: Modifies a container's `command`.
                          items:
                            description: A modification of a container's `command` or `args`.
                            properties:
                              containerName:
                                description: The container's name. An object without this container is not modified.
                                type: string
                              operator:
                                description: "`add` appends the items of `value`; `remove` removes every item that equals one of them."
                                enum:
                                - add
                                - remove
                                type: string
                              value:
                                description: The items to add or remove.
                                items:
                                  type: string
                                type: array
                            required:
                            - containerName
                            - operator
                            type: object
                          type: array
                        envOverrider:
                          description: Modifies containers' environment variables by name.
                          items:
                            description: >-
                              A modification of one environment variable, in any built-in kind that has a pod
                              spec.
                            properties:
                              containerName:
                                description: >-
                                  The name of a container or init container. Omit it to select all containers
                                  except init containers.
                                nullable: true
                                type: string
                              name:
                                description: The variable's name.
                                type: string
                              operator:
                                description: "`add` sets the variable, `replace` sets it only where it already exists, `remove` removes it."
                                enum:
                                - add
                                - remove
                                - replace
                                type: string
                              value:
                                description: The variable's value.
                                nullable: true
                                type: string
                              valueFrom:
                                description: >-
                                  The source of the variable's value, in the same format as in a pod. Mutually
                                  exclusive with `value`.
                                type: object
                                x-kubernetes-preserve-unknown-fields: true
                            required:
                            - name
                            - operator
                            type: object
                          type: array
                        fieldOverrider:
                          description: >-
                            Modifies a JSON or YAML document that is embedded in a string, as in a
                            ConfigMap.
                          items:
                            description: Patches for a document that is embedded in a string.
                            properties:
                              fieldPath:
                                description: A JSON pointer to the string, such as `/data/config.yaml`.
                                type: string
                              json:
                                description: The patches for a JSON document.
                                items:
                                  description: One patch operation on an embedded document.
                                  properties:
                                    operator:
                                      description: The JSON patch operation.
                                      enum:
                                      - add
                                      - remove
                                      - replace
                                      type: string
                                    subPath:
                                      description: A JSON pointer into the document.
                                      type: string
                                    value:
                                      description: The value for `add` and `replace`.
                                      x-kubernetes-preserve-unknown-fields: true
                                  required:
                                  - operator
                                  - subPath
                                  type: object
                                type: array
                              yaml:
                                description: >-
                                  The patches for a YAML document. Its comments are dropped, and its keys are
                                  sorted.
                                items:
                                  description: One patch operation on an embedded document.
                                  properties:
                                    operator:
                                      description: The JSON patch operation.
                                      enum:
                                      - add
                                      - remove
                                      - replace
                                      type: string
                                    subPath:
                                      description: A JSON pointer into the document.
                                      type: string
                                    value:
                                      description: The value for `add` and `replace`.
                                      x-kubernetes-preserve-unknown-fields: true
                                  required:
                                  - operator
                                  - subPath
                                  type: object
                                type: array
                            required:
                            - fieldPath
                            type: object
                          type: array
                        imageOverrider:
                          description: Modifies one component of container image references.
                          items:
                            description: A modification of one component of container image references.
                            properties:
                              allContainers:
                                description: |-
                                  If true, init containers are also modified. Admission defaults it to true for a new `Registry` overrider, and to
                                  the stored value for an unchanged one.
                                nullable: true
                                type: boolean
                              component:
                                description: The component to modify. `Tag` also applies to a digest.
                                enum:
                                - Registry
                                - Repository
                                - Tag
                                type: string
                              operator:
                                description: |-
                                  `add` appends `value` to the component, `replace` replaces the component with it, `remove` removes the
                                  component.
                                enum:
                                - add
                                - remove
                                - replace
                                type: string
                              predicate:
                                description: |-
                                  Selects a single image, in an object of any kind. If omitted, the containers of the built-in workload kinds are
                                  modified.
                                nullable: true
                                properties:
                                  path:
                                    description: A JSON pointer to the image reference, such as `/spec/image`.
                                    type: string
                                required:
                                - path
                                type: object
                              value:
                                description: The value to append or substitute.
                                nullable: true
                                type: string
                            required:
                            - component
                            - operator
                            type: object
                          type: array
                        labelsOverrider:
                          description: Modifies the object's `metadata.labels`.
                          items:
                            description: A modification of labels or annotations.
                            properties:
                              operator:
                                description: "`add` sets each key, `replace` sets only existing keys, `remove` removes the keys regardless of their values."
                                enum:
                                - add
                                - remove
                                - replace
                                type: string
                              value:
                                additionalProperties:
                                  type: string
                                description: The keys and their values.
                                type: object
                            required:
                            - operator
                            - value
                            type: object
                          type: array
                        plaintext:
                          description: Modifies any field, with JSON patch semantics.
                          items:
                            description: One patch operation on the object.
                            properties:
                              operator:
                                description: The JSON patch operation.
                                enum:
                                - add
                                - remove
                                - replace
                                type: string
                              path:
                                description: |-
                                  A JSON pointer, such as `/spec/replicas`. In a list, `-` is the position after the last item, and `-1` is the
                                  last item.
                                type: string
                              value:
                                description: The value for `add` and `replace`.
                                x-kubernetes-preserve-unknown-fields: true
                            required:
                            - operator
                            - path
                            type: object
                          type: array
                        substituteClusterValues:
                          description: |-
                            If true, `${cluster.name}`, `${cluster.region}`, `${cluster.provider}` and `${cluster.labels.KEY}` in every
                            `value` of these overriders are replaced with the target cluster's values.
                          nullable: true
                          type: boolean
                      type: object
                    targetCluster:
                      description: The clusters that the rule applies to. Omit it to select all.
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
                  - overriders
                  type: object
                type: array
              overriders:
                description: The overriders of a single rule. Mutually exclusive with `overrideRules`.
                nullable: true
                properties:
                  annotationsOverrider:
                    description: Modifies the object's `metadata.annotations`.
                    items:
                      description: A modification of labels or annotations.
                      properties:
                        operator:
                          description: "`add` sets each key, `replace` sets only existing keys, `remove` removes the keys regardless of their values."
                          enum:
                          - add
                          - remove
                          - replace
                          type: string
                        value:
                          additionalProperties:
                            type: string
                          description: The keys and their values.
                          type: object
                      required:
                      - operator
                      - value
                      type: object
                    type: array
                  argsOverrider:
                    description: Modifies a container's `args`.
                    items:
                      description: A modification of a container's `command` or `args`.
                      properties:
                        containerName:
                          description: The container's name. An object without this container is not modified.
                          type: string
                        operator:
                          description: "`add` appends the items of `value`; `remove` removes every item that equals one of them."
                          enum:
                          - add
                          - remove
                          type: string
                        value:
                          description: The items to add or remove.
                          items:
                            type: string
                          type: array
                      required:
                      - containerName
                      - operator
                      type: object
                    type: array
                  commandOverrider:
                    description: Modifies a container's `command`.
                    items:
                      description: A modification of a container's `command` or `args`.
                      properties:
                        containerName:
                          description: The container's name. An object without this container is not modified.
                          type: string
                        operator:
                          description: "`add` appends the items of `value`; `remove` removes every item that equals one of them."
                          enum:
                          - add
                          - remove
                          type: string
                        value:
                          description: The items to add or remove.
                          items:
                            type: string
                          type: array
                      required:
                      - containerName
                      - operator
                      type: object
                    type: array
                  envOverrider:
                    description: Modifies containers' environment variables by name.
                    items:
                      description: >-
                        A modification of one environment variable, in any built-in kind that has a pod
                        spec.
                      properties:
                        containerName:
                          description: >-
                            The name of a container or init container. Omit it to select all containers
                            except init containers.
                          nullable: true
                          type: string
                        name:
                          description: The variable's name.
                          type: string
                        operator:
                          description: "`add` sets the variable, `replace` sets it only where it already exists, `remove` removes it."
                          enum:
                          - add
                          - remove
                          - replace
                          type: string
                        value:
                          description: The variable's value.
                          nullable: true
                          type: string
                        valueFrom:
                          description: >-
                            The source of the variable's value, in the same format as in a pod. Mutually
                            exclusive with `value`.
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                      required:
                      - name
                      - operator
                      type: object
                    type: array
                  fieldOverrider:
                    description: >-
                      Modifies a JSON or YAML document that is embedded in a string, as in a
                      ConfigMap.
                    items:
                      description: Patches for a document that is embedded in a string.
                      properties:
                        fieldPath:
                          description: A JSON pointer to the string, such as `/data/config.yaml`.
                          type: string
                        json:
                          description: The patches for a JSON document.
                          items:
                            description: One patch operation on an embedded document.
                            properties:
                              operator:
                                description: The JSON patch operation.
                                enum:
                                - add
                                - remove
                                - replace
                                type: string
                              subPath:
                                description: A JSON pointer into the document.
                                type: string
                              value:
                                description: The value for `add` and `replace`.
                                x-kubernetes-preserve-unknown-fields: true
                            required:
                            - operator
                            - subPath
                            type: object
                          type: array
                        yaml:
                          description: >-
                            The patches for a YAML document. Its comments are dropped, and its keys are
                            sorted.
                          items:
                            description: One patch operation on an embedded document.
                            properties:
                              operator:
                                description: The JSON patch operation.
                                enum:
                                - add
                                - remove
                                - replace
                                type: string
                              subPath:
                                description: A JSON pointer into the document.
                                type: string
                              value:
                                description: The value for `add` and `replace`.
                                x-kubernetes-preserve-unknown-fields: true
                            required:
                            - operator
                            - subPath
                            type: object
                          type: array
                      required:
                      - fieldPath
                      type: object
                    type: array
                  imageOverrider:
                    description: Modifies one component of container image references.
                    items:
                      description: A modification of one component of container image references.
                      properties:
                        allContainers:
                          description: |-
                            If true, init containers are also modified. Admission defaults it to true for a new `Registry` overrider, and to
                            the stored value for an unchanged one.
                          nullable: true
                          type: boolean
                        component:
                          description: The component to modify. `Tag` also applies to a digest.
                          enum:
                          - Registry
                          - Repository
                          - Tag
                          type: string
                        operator:
                          description: |-
                            `add` appends `value` to the component, `replace` replaces the component with it, `remove` removes the
                            component.
                          enum:
                          - add
                          - remove
                          - replace
                          type: string
                        predicate:
                          description: |-
                            Selects a single image, in an object of any kind. If omitted, the containers of the built-in workload kinds are
                            modified.
                          nullable: true
                          properties:
                            path:
                              description: A JSON pointer to the image reference, such as `/spec/image`.
                              type: string
                          required:
                          - path
                          type: object
                        value:
                          description: The value to append or substitute.
                          nullable: true
                          type: string
                      required:
                      - component
                      - operator
                      type: object
                    type: array
                  labelsOverrider:
                    description: Modifies the object's `metadata.labels`.
                    items:
                      description: A modification of labels or annotations.
                      properties:
                        operator:
                          description: "`add` sets each key, `replace` sets only existing keys, `remove` removes the keys regardless of their values."
                          enum:
                          - add
                          - remove
                          - replace
                          type: string
                        value:
                          additionalProperties:
                            type: string
                          description: The keys and their values.
                          type: object
                      required:
                      - operator
                      - value
                      type: object
                    type: array
                  plaintext:
                    description: Modifies any field, with JSON patch semantics.
                    items:
                      description: One patch operation on the object.
                      properties:
                        operator:
                          description: The JSON patch operation.
                          enum:
                          - add
                          - remove
                          - replace
                          type: string
                        path:
                          description: |-
                            A JSON pointer, such as `/spec/replicas`. In a list, `-` is the position after the last item, and `-1` is the
                            last item.
                          type: string
                        value:
                          description: The value for `add` and `replace`.
                          x-kubernetes-preserve-unknown-fields: true
                      required:
                      - operator
                      - path
                      type: object
                    type: array
                  substituteClusterValues:
                    description: |-
                      If true, `${cluster.name}`, `${cluster.region}`, `${cluster.provider}` and `${cluster.labels.KEY}` in every
                      `value` of these overriders are replaced with the target cluster's values.
                    nullable: true
                    type: boolean
                type: object
              resourceSelectors:
                description: The templates to modify. Omit it to select all templates in the policy's scope.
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
                type: array
              targetCluster:
                description: The clusters of a single rule. Mutually exclusive with `overrideRules`.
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
            type: object
        required:
        - spec
        title: ClusterOverridePolicy
        type: object
    served: true
    storage: true
