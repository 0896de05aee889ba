apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: resourceinterpreterwebhookconfigurations.config.karmada.io
spec:
  group: config.karmada.io
  names:
    categories:
    - karmada-io
    kind: ResourceInterpreterWebhookConfiguration
    plural: resourceinterpreterwebhookconfigurations
    singular: resourceinterpreterwebhookconfiguration
  scope: Cluster
  versions:
  - name: v1alpha1
    schema:
      openAPIV3Schema:
        description: >-
          HTTPS webhooks that interpret objects of the matching kinds. They take
          precedence over the built-in interpreters.
        properties:
          webhooks:
            description: >-
              The webhooks. Of all that match, the first by configuration name and then by
              webhook name is called.
            items:
              description: One interpreter webhook.
              properties:
                clientConfig:
                  description: The connection settings.
                  properties:
                    caBundle:
                      description: >-
                        The base64-encoded PEM bundle of the CAs that verify the webhook's certificate.
                        Defaults to the system's CAs.
                      nullable: true
                      type: string
                    service:
                      description: |-
                        A Service, addressed as `NAME.NAMESPACE.svc`, or by its external name if it is an ExternalName Service on the
                        hub.
                      nullable: true
                      properties:
                        name:
                          description: The Service's name.
                          type: string
                        namespace:
                          description: The Service's namespace.
                          type: string
                        path:
                          description: The URL path of the POST request.
                          nullable: true
                          type: string
                        port:
                          description: The Service's port. Defaults to 443.
                          format: int32
                          nullable: true
                          type: integer
                      required:
                      - namespace
                      - name
                      type: object
                    url:
                      description: An `https://` URL.
                      nullable: true
                      type: string
                  type: object
                interpreterContextVersions:
                  description: The request versions that the webhook supports. Must include `v1alpha1`.
                  items:
                    type: string
                  type: array
                name:
                  description: The webhook's name, used in messages.
                  type: string
                rules:
                  description: >-
                    The operations and kinds for which the webhook is called. It is called if any
                    rule matches.
                  items:
                    description: A set of operations and kinds. In each list, `*` matches all values.
                    properties:
                      apiGroups:
                        description: The API groups; the core group is the empty string.
                        items:
                          type: string
                        type: array
                      apiVersions:
                        description: The API versions, without the group.
                        items:
                          type: string
                        type: array
                      kinds:
                        description: The kinds.
                        items:
                          type: string
                        type: array
                      operations:
                        description: The interpreter operations, such as `InterpretHealth`.
                        items:
                          type: string
                        type: array
                    required:
                    - operations
                    - apiGroups
                    - apiVersions
                    - kinds
                    type: object
                  type: array
                timeoutSeconds:
                  description: The request timeout in seconds, from 1 to 30. Defaults to 10.
                  format: int32
                  nullable: true
                  type: integer
              required:
              - name
              - clientConfig
              - interpreterContextVersions
              type: object
            type: array
        required:
        - webhooks
        title: WebhookConfiguration
        type: object
    served: true
    storage: true
