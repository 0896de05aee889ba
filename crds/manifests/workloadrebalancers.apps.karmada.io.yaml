apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: workloadrebalancers.apps.karmada.io
spec:
  group: apps.karmada.io
  names:
    kind: WorkloadRebalancer
    plural: workloadrebalancers
    singular: workloadrebalancer
  scope: Cluster
  versions:
  - name: v1alpha1
    schema:
      openAPIV3Schema:
        description: >-
          Reschedules workloads once, as if they were new. `regatta rebalance` creates
          one.
        properties:
          spec:
            description: The workloads to reschedule.
            properties:
              ttlSecondsAfterFinished:
                description: The number of seconds after `finishTime` at which this object is deleted.
                format: int32
                minimum: 0.0
                nullable: true
                type: integer
              workloads:
                description: The templates to reschedule.
                items:
                  description: A reference to a template.
                  properties:
                    apiVersion:
                      description: The template's API version.
                      type: string
                    kind:
                      description: The template's kind.
                      type: string
                    name:
                      description: The template's name.
                      type: string
                    namespace:
                      description: The template's namespace, if the kind is namespaced.
                      type: string
                  required:
                  - apiVersion
                  - kind
                  - name
                  type: object
                minItems: 1
                type: array
            required:
            - workloads
            type: object
          status:
            description: The result of the rebalance request for each workload.
            nullable: true
            properties:
              finishTime:
                description: The time at which the last workload's result was recorded.
                format: date-time
                nullable: true
                type: string
              observedGeneration:
                description: The generation that this status reflects.
                format: int64
                nullable: true
                type: integer
              observedWorkloads:
                description: >-
                  One entry per workload. A successful entry remains after the workload is
                  removed from `spec.workloads`.
                items:
                  description: The result for one workload.
                  properties:
                    reason:
                      description: "The reason for a failure: `ReferencedBindingNotFound`."
                      nullable: true
                      type: string
                    result:
                      description: |-
                        `Successful` once the request is recorded in the binding, whose conditions report the scheduling result; or
                        `Failed`.
                      nullable: true
                      type: string
                    workload:
                      description: The template.
                      properties:
                        apiVersion:
                          description: The template's API version.
                          type: string
                        kind:
                          description: The template's kind.
                          type: string
                        name:
                          description: The template's name.
                          type: string
                        namespace:
                          description: The template's namespace, if the kind is namespaced.
                          type: string
                      required:
                      - apiVersion
                      - kind
                      - name
                      type: object
                  required:
                  - workload
                  type: object
                type: array
            type: object
        required:
        - spec
        title: WorkloadRebalancer
        type: object
    served: true
    storage: true
    subresources:
      status: {}
