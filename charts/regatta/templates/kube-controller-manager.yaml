{{- define "regatta.kubeControllerManager" -}}
command: [kube-controller-manager]
args:
  {{- /* None of these controllers creates pods. */}}
  - --controllers=namespace,garbagecollector,serviceaccount-token,ttl-after-finished,clusterrole-aggregation
  - --kubeconfig=/secrets/kubeconfig
  - --root-ca-file=/secrets/ca.crt
  - --service-account-private-key-file=/secrets/service-account.key
  - --kube-api-qps=2000
  - --kube-api-burst=4000
  - --profiling=false
{{ include "regatta.probes" (dict "scheme" "HTTPS" "port" 10257 "live" "/healthz" "ready" "/healthz") }}
{{- end }}

{{- if not .Values.externalHub.secretName }}
{{- $part := dict "root" . "part" "kube-controller-manager" "values" .Values.kubeControllerManager "secret" "kube-controller-manager" }}
{{ include "regatta.deployment" (merge $part (dict "awaits" (include "regatta.hubAddress" .) "container" (include "regatta.kubeControllerManager" .))) }}
{{- end }}
