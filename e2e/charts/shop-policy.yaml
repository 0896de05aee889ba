apiVersion: policy.karmada.io/v1alpha1
kind: ClusterPropagationPolicy
metadata: {name: shop}
spec:
  resourceSelectors:
    - {apiVersion: "*", kind: "*", namespace: shop}
    - {apiVersion: apiextensions.k8s.io/v1, kind: CustomResourceDefinition, name: tills.shop.test.example}
