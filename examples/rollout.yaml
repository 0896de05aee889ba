# A Deployment whose changes go to member1, then member2, then, once approved, to the rest. Apply it to the hub:
#   kubectl apply -f examples/rollout.yaml
#   kubectl set image deploy/web web=nginx:1.29 -n rollout
#   regatta rollout status deploy/web -n rollout
apiVersion: v1
kind: Namespace
metadata:
  name: rollout
---
apiVersion: policy.karmada.io/v1alpha1
kind: PropagationPolicy
metadata:
  name: web
  namespace: rollout
spec:
  resourceSelectors:
    - {apiVersion: apps/v1, kind: Deployment, name: web}
  propagateDeps: true
  rolloutStrategy:
    staged:
      stages:
        - {name: canary, clusterSelector: {clusterNames: [member1]}, minSuccessTime: 10s}
        - {name: early, clusterSelector: {clusterNames: [member2]}}
        - {name: everywhere, maxConcurrency: 25%, approval: true}
      timeout: 2m
      onFailure: {action: Rollback}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: web
  namespace: rollout
spec:
  replicas: 2
  selector:
    matchLabels: {app: web}
  template:
    metadata:
      labels: {app: web}
    spec:
      containers:
        - {name: web, image: "nginx:1.28"}
