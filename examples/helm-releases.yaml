# Sends everything that Helm installs on the hub to every member:
#   kubectl apply -f examples/helm-releases.yaml
#   helm install podinfo oci://ghcr.io/stefanprodan/charts/podinfo -n podinfo --create-namespace --wait
# For one release only, select on app.kubernetes.io/instance instead.
apiVersion: policy.karmada.io/v1alpha1
kind: ClusterPropagationPolicy
metadata:
  name: helm-releases
spec:
  resourceSelectors:
    - apiVersion: "*"
      kind: "*"
      labelSelector: &helm
        matchLabels: {app.kubernetes.io/managed-by: Helm}
    # A wildcard covers namespaced kinds only.
    - {apiVersion: rbac.authorization.k8s.io/v1, kind: ClusterRole, labelSelector: *helm}
    - {apiVersion: rbac.authorization.k8s.io/v1, kind: ClusterRoleBinding, labelSelector: *helm}
    - {apiVersion: admissionregistration.k8s.io/v1, kind: MutatingWebhookConfiguration, labelSelector: *helm}
    - {apiVersion: admissionregistration.k8s.io/v1, kind: ValidatingWebhookConfiguration, labelSelector: *helm}
    - {apiVersion: apiregistration.k8s.io/v1, kind: APIService, labelSelector: *helm}
    - {apiVersion: networking.k8s.io/v1, kind: IngressClass, labelSelector: *helm}
    - {apiVersion: scheduling.k8s.io/v1, kind: PriorityClass, labelSelector: *helm}
    # Helm does not label what is in a chart's crds/ folder.
    - {apiVersion: apiextensions.k8s.io/v1, kind: CustomResourceDefinition}
