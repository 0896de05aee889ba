# One object of each built-in kind that users write and that Kubernetes 1.29 serves.
apiVersion: policy.karmada.io/v1alpha1
kind: PropagationPolicy
metadata: {name: zoo}
spec:
  resourceSelectors: [{apiVersion: "*", kind: "*"}]
---
apiVersion: policy.karmada.io/v1alpha1
kind: ClusterPropagationPolicy
metadata: {name: zoo}
spec:
  resourceSelectors:
    - {apiVersion: v1, kind: PersistentVolume, name: zoo}
    - {apiVersion: rbac.authorization.k8s.io/v1, kind: ClusterRole, name: zoo}
    - {apiVersion: rbac.authorization.k8s.io/v1, kind: ClusterRoleBinding, name: zoo}
    - {apiVersion: storage.k8s.io/v1, kind: StorageClass, name: zoo}
    - {apiVersion: storage.k8s.io/v1, kind: CSIDriver, name: zoo}
    - {apiVersion: scheduling.k8s.io/v1, kind: PriorityClass, name: zoo}
    - {apiVersion: node.k8s.io/v1, kind: RuntimeClass, name: zoo}
    - {apiVersion: networking.k8s.io/v1, kind: IngressClass, name: zoo}
    - {apiVersion: flowcontrol.apiserver.k8s.io/v1, kind: PriorityLevelConfiguration, name: zoo}
    - {apiVersion: flowcontrol.apiserver.k8s.io/v1, kind: FlowSchema, name: zoo}
    - {apiVersion: admissionregistration.k8s.io/v1, kind: MutatingWebhookConfiguration, name: zoo}
    - {apiVersion: admissionregistration.k8s.io/v1, kind: ValidatingWebhookConfiguration, name: zoo}
---
apiVersion: v1
kind: ConfigMap
metadata: {name: zoo}
data: {value: "1"}
---
apiVersion: v1
kind: Secret
metadata: {name: zoo}
stringData: {value: "1"}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: zoo}
imagePullSecrets: [{name: zoo}]
---
apiVersion: v1
kind: Service
metadata: {name: zoo}
spec: {type: LoadBalancer, ports: [{port: 80}]}
---
apiVersion: v1
kind: Endpoints
metadata: {name: zoo}
subsets: [{addresses: [{ip: 192.0.2.1}], ports: [{port: 80}]}]
---
apiVersion: v1
kind: LimitRange
metadata: {name: zoo}
spec: {limits: [{type: Container, defaultRequest: {cpu: 10m}}]}
---
apiVersion: v1
kind: ResourceQuota
metadata: {name: zoo}
spec: {hard: {secrets: "99"}}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: zoo}
spec: {accessModes: [ReadWriteOnce], storageClassName: zoo, resources: {requests: {storage: 1Gi}}}
---
apiVersion: v1
kind: Pod
metadata: {name: zoo}
spec: {containers: [{name: app, image: zoo}]}
---
apiVersion: v1
kind: PodTemplate
metadata: {name: zoo}
template: {metadata: {labels: {app: template}}, spec: {containers: [{name: app, image: zoo}]}}
---
apiVersion: v1
kind: ReplicationController
metadata: {name: zoo}
spec:
  template: {metadata: {labels: {app: controller}}, spec: {containers: [{name: app, image: zoo}]}}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: zoo}
spec:
  selector: {matchLabels: {app: deployment}}
  template: {metadata: {labels: {app: deployment}}, spec: {containers: [{name: app, image: zoo}]}}
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: zoo}
spec:
  selector: {matchLabels: {app: stateful}}
  template: {metadata: {labels: {app: stateful}}, spec: {containers: [{name: app, image: zoo}]}}
  volumeClaimTemplates: []
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: zoo}
spec:
  selector: {matchLabels: {app: daemon}}
  template: {metadata: {labels: {app: daemon}}, spec: {containers: [{name: app, image: zoo}]}}
---
apiVersion: apps/v1
kind: ReplicaSet
metadata: {name: zoo}
spec:
  selector: {matchLabels: {app: set}}
  template: {metadata: {labels: {app: set}}, spec: {containers: [{name: app, image: zoo}]}}
---
apiVersion: batch/v1
kind: Job
metadata: {name: zoo}
spec:
  template: {metadata: {labels: {app: job}}, spec: {restartPolicy: Never, containers: [{name: app, image: zoo}]}}
---
apiVersion: batch/v1
kind: CronJob
metadata: {name: zoo}
spec:
  schedule: "@yearly"
  suspend: true
  jobTemplate:
    spec:
      template: {metadata: {labels: {app: cron}}, spec: {restartPolicy: Never, containers: [{name: app, image: zoo}]}}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {name: zoo}
spec: {scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: zoo}, maxReplicas: 3}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: zoo}
spec: {minAvailable: 1, selector: {matchLabels: {app: deployment}}}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata: {name: zoo}
spec: {defaultBackend: {service: {name: zoo, port: {number: 80}}}}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: zoo}
spec: {podSelector: {}, ingress: [{}]}
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata: {name: zoo}
addressType: IPv4
endpoints: [{addresses: [192.0.2.1]}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: zoo}
rules: [{apiGroups: [""], resources: [pods], verbs: [get]}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: zoo}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: zoo}
subjects: [{kind: ServiceAccount, name: zoo}]
---
apiVersion: v1
kind: PersistentVolume
metadata: {name: zoo}
spec: {accessModes: [ReadWriteOnce], storageClassName: zoo, capacity: {storage: 1Gi}, hostPath: {path: /zoo}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: zoo}
aggregationRule: {clusterRoleSelectors: [{matchLabels: {rbac.authorization.k8s.io/aggregate-to-view: "true"}}]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: zoo}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: zoo}
subjects: [{kind: ServiceAccount, namespace: zoo, name: zoo}]
---
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata: {name: zoo}
provisioner: test.example/none
---
apiVersion: storage.k8s.io/v1
kind: CSIDriver
metadata: {name: zoo}
spec: {attachRequired: false}
---
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata: {name: zoo}
value: 1
---
apiVersion: node.k8s.io/v1
kind: RuntimeClass
metadata: {name: zoo}
handler: zoo
---
apiVersion: networking.k8s.io/v1
kind: IngressClass
metadata: {name: zoo}
spec: {controller: test.example/none}
---
apiVersion: flowcontrol.apiserver.k8s.io/v1
kind: PriorityLevelConfiguration
metadata: {name: zoo}
spec: {type: Limited, limited: {nominalConcurrencyShares: 1, limitResponse: {type: Reject}}}
---
apiVersion: flowcontrol.apiserver.k8s.io/v1
kind: FlowSchema
metadata: {name: zoo}
spec: {priorityLevelConfiguration: {name: zoo}}
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata: {name: zoo}
webhooks:
  - name: zoo.test.example
    clientConfig: {service: {namespace: zoo, name: zoo}}
    rules: [{apiGroups: [none.test.example], apiVersions: [v1], resources: [nothings], operations: [CREATE]}]
    sideEffects: None
    admissionReviewVersions: [v1]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata: {name: zoo}
webhooks:
  - name: zoo.test.example
    clientConfig: {service: {namespace: zoo, name: zoo}}
    rules: [{apiGroups: [none.test.example], apiVersions: [v1], resources: [nothings], operations: [CREATE]}]
    sideEffects: None
    admissionReviewVersions: [v1]
