# The image for Regatta's two servers and its Jobs.
image:
  repository: regatta
  # Defaults to the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# The hosting cluster's DNS domain.
clusterDomain: cluster.local

certificates:
  # Additional DNS names and IP addresses (SANs) for the hub's certificate, such as a load balancer's.
  extraNames: []
  # A certificate is renewed when half of this period remains.
  validity: 365d
  # The schedule of the CronJob that renews certificates.
  schedule: "17 3 * * *"

# Defaults for every component that does not set these itself.
nodeSelector: {}
tolerations: []
priorityClassName: ""

# On OpenShift, set the user and the groups to null.
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}

# The five components below also accept extraArgs, a map from flag names (without dashes) to values, and these pod
# settings: extraEnv, extraVolumes, extraVolumeMounts, extraInitContainers, podAnnotations, podLabels, nodeSelector,
# tolerations, affinity and priorityClassName.

etcd:
  # 1, 3 or 5. It cannot change after the install.
  replicaCount: 1
  image: {repository: registry.k8s.io/etcd, tag: 3.6.5-0}
  resources:
    requests: {cpu: 100m, memory: 256Mi}
  persistence:
    # Without a volume, the hub loses all its data when etcd's pod is replaced.
    enabled: true
    size: 10Gi
    # Defaults to the cluster's default StorageClass.
    storageClass: ""
  # If endpoints is set, the chart installs no etcd.
  external:
    endpoints: []
    # A Secret with ca.crt, tls.crt and tls.key.
    secretName: ""
    keyPrefix: /registry

# The hub's kube-apiserver.
apiServer:
  replicaCount: 1
  image: {repository: registry.k8s.io/kube-apiserver, tag: v1.34.3}
  resources:
    requests: {cpu: 200m, memory: 512Mi}
  # ClusterIP, NodePort or LoadBalancer. The port is 5443.
  serviceType: ClusterIP
  # 0 lets the cluster allocate a port.
  nodePort: 0
  serviceAnnotations: {}

kubeControllerManager:
  replicaCount: 1
  image: {repository: registry.k8s.io/kube-controller-manager, tag: v1.34.3}
  resources:
    requests: {cpu: 50m, memory: 128Mi}

# regatta-apiserver.
aggregatedApiServer:
  replicaCount: 1
  resources:
    requests: {cpu: 50m, memory: 64Mi}

# regatta-controller-manager.
controllerManager:
  replicaCount: 1
  resources:
    requests: {cpu: 100m, memory: 128Mi}
  # Set this to the old hub's ID, so that a rebuilt hub takes over the old hub's copies.
  hubId: ""

# Installs only Regatta's two servers, for an existing hub such as Karmada's. See docs/karmada-migration.md.
externalHub:
  # The Secret and key that contain an admin kubeconfig for that hub.
  secretName: ""
  key: kubeconfig
  # Run `regatta migrate` instead of `regatta init`, with these arguments, such as --accept-changes.
  migrate: false
  migrateArgs: []

# The allowlist of exec credential plugins for members' kubeconfigs; see examples/eks.yaml.
credentialCommands: {}

# The ServiceAccount of Regatta's two servers. It has no RBAC permissions in the hosting cluster. Annotate it to attach
# a cloud identity.
serviceAccount:
  annotations: {}

# For the Prometheus operator.
serviceMonitor:
  enabled: false
  labels: {}
  interval: 30s

# Additional manifests to install with the release.
extraObjects: []
