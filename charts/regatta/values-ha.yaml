# High availability: three etcd members and two replicas of every other component, spread over nodes and zones.
# Use these values from the first install.
etcd:
  replicaCount: 3
apiServer:
  replicaCount: 2
kubeControllerManager:
  replicaCount: 2
aggregatedApiServer:
  replicaCount: 2
controllerManager:
  replicaCount: 2
