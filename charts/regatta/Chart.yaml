apiVersion: v2
name: regatta
description: A Kubernetes federation control plane that speaks Karmada's API
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
