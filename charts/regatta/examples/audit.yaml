# The hub's kube-apiserver logs who changed what, and who read a Secret. No object's content is logged.
apiServer:
  extraArgs:
    audit-policy-file: /audit/policy.yaml
    audit-log-path: "-"
  extraVolumes:
    - {name: audit, configMap: {name: hub-audit-policy}}
  extraVolumeMounts:
    - {name: audit, mountPath: /audit, readOnly: true}
extraObjects:
  - apiVersion: v1
    kind: ConfigMap
    metadata: {name: hub-audit-policy}
    data:
      policy.yaml: |
        apiVersion: audit.k8s.io/v1
        kind: Policy
        omitStages: [RequestReceived]
        rules:
          - {level: None, resources: [{group: coordination.k8s.io}]}
          - {level: Metadata, resources: [{group: "", resources: [secrets]}]}
          - {level: Metadata, verbs: [create, update, patch, delete, deletecollection]}
