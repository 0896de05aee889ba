# Six replicas over all clusters, which leave a cluster that has been down for a minute. Apply it to the hub:
#   kubectl apply -f examples/failover.yaml

# Once for the fleet: a cluster that is not Ready gets a NoExecute taint, and loses it when it returns.
apiVersion: policy.karmada.io/v1alpha1
kind: ClusterTaintPolicy
metadata:
  name: failover
spec:
  addOnConditions:
    - {conditionType: Ready, operator: NotIn, statusValues: ["True"]}
  removeOnConditions:
    - {conditionType: Ready, operator: In, statusValues: ["True"]}
  taints:
    - {key: failover.example/down, effect: NoExecute}
---
apiVersion: v1
kind: Namespace
metadata:
  name: failover
---
apiVersion: policy.karmada.io/v1alpha1
kind: PropagationPolicy
metadata:
  name: web
  namespace: failover
spec:
  resourceSelectors:
    - {apiVersion: apps/v1, kind: Deployment, name: web}
  propagateDeps: true
  placement:
    replicaScheduling:
      replicaSchedulingType: Divided
    # A policy without this toleration leaves at once; one without tolerationSeconds never does.
    clusterTolerations:
      - {key: failover.example/down, operator: Exists, effect: NoExecute, tolerationSeconds: 60}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: web
  namespace: failover
data:
  GREETING: hello
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: web
  namespace: failover
spec:
  replicas: 6
  selector:
    matchLabels:
      app: web
  template:
    metadata:
      labels:
        app: web
    spec:
      containers:
        - name: web
          image: nginx:1.28
          envFrom:
            - configMapRef:
                name: web
