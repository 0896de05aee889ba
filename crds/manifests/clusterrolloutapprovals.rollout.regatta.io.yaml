apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: clusterrolloutapprovals.rollout.regatta.io
spec:
  group: rollout.regatta.io
  names:
    kind: ClusterRolloutApproval
    plural: clusterrolloutapprovals
    singular: clusterrolloutapproval
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.kind
      name: Kind
      type: string
    - jsonPath: .spec.name
      name: Template
      type: string
    - jsonPath: .spec.revision
      name: Revision
      type: string
    - jsonPath: .spec.stage
      name: Stage
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: Approves one revision of a cluster-scoped template for one rollout stage.
        properties:
          spec:
            description: The template, revision and stage that are approved.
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
              revision:
                description: The revision's `name`, from the binding's `spec.rollout`.
                type: string
              stage:
                description: The stage's name.
                type: string
            required:
            - apiVersion
            - kind
            - name
            - revision
            - stage
            type: object
        required:
        - spec
        title: ClusterRolloutApproval
        type: object
    served: true
    storage: true
