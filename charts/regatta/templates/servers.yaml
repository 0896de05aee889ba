{{- define "regatta.apiserver" -}}
args:
  - apiserver
  - --listen=[::]:8443
  - --tls-cert-file=/secrets/tls.crt
  - --tls-private-key-file=/secrets/tls.key
  - --kubeconfig={{ include "regatta.kubeconfig" . }}
  - --credential-commands=/commands/commands.yaml
volumeMounts:
  - {name: commands, mountPath: /commands, readOnly: true}
{{- /* The pod keeps serving until it is removed from the Service's endpoints. */}}
lifecycle: {preStop: {sleep: {seconds: 3}}}
{{ include "regatta.probes" (dict "scheme" "HTTPS" "port" 8443 "live" "/healthz" "ready" "/readyz") }}
{{- end }}

{{- define "regatta.controllerManager" -}}
args:
  - controller-manager
  - --listen=[::]:10357
  {{- /* A restarted container need not wait for its own Lease to expire. */}}
  - --leader-identity=$(POD_NAME)
  {{- with .Values.controllerManager.hubId }}
  - {{ printf "--hub-id=%s" . | quote }}
  {{- end }}
  - --kubeconfig={{ include "regatta.kubeconfig" . }}
  - --credential-commands=/commands/commands.yaml
volumeMounts:
  - {name: commands, mountPath: /commands, readOnly: true}
env:
  - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
ports:
  - {name: metrics, containerPort: 10357}
{{ include "regatta.probes" (dict "scheme" "HTTP" "port" 10357 "live" "/healthz" "ready" "/readyz") }}
{{- end }}

{{- $commands := toYaml (dict "providers" (.Values.credentialCommands.providers | default list)) }}
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "regatta.metadata" (dict "root" . "part" "servers") | nindent 2 }}
  annotations: {{ toJson .Values.serviceAccount.annotations }}
---
apiVersion: v1
kind: ConfigMap
metadata: {{- include "regatta.metadata" (dict "root" . "part" "commands") | nindent 2 }}
data:
  commands.yaml: {{ quote $commands }}

{{- $apiserver := dict "part" "apiserver" "values" .Values.aggregatedApiServer "container" (include "regatta.apiserver" .) }}
{{- $_ := set $apiserver "port" (dict "name" "https" "port" 443 "targetPort" 8443) }}
{{- $controller := dict "part" "controller-manager" "values" .Values.controllerManager "container" (include "regatta.controllerManager" .) }}
{{- $_ := set $controller "port" (dict "name" "metrics" "port" 10357) }}
{{- range $part := list $apiserver $controller }}
{{- $_ := set $part "root" $ }}
{{- $_ := merge $part (dict "secret" $part.part "account" "servers" "awaits" (include "regatta.hubAddress" $)) }}
{{- $_ := set $part "annotations" (dict "regatta.io/commands" (sha256sum $commands)) }}
{{- $_ := set $part "volumes" (list (dict "name" "commands" "configMap" (dict "name" (printf "%s-commands" $.Release.Name)))) }}
---
apiVersion: v1
kind: Service
metadata: {{- include "regatta.metadata" $part | nindent 2 }}
spec:
  selector: {{- include "regatta.selector" $part | nindent 4 }}
  ports: [{{ toJson $part.port }}]
---
{{ include "regatta.deployment" $part }}
{{- end }}

{{- with .Values.serviceMonitor }}
{{- if .enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata: {{- include "regatta.metadata" (dict "root" $ "part" "metrics" "labels" .labels) | nindent 2 }}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: regatta, app.kubernetes.io/instance: {{ $.Release.Name }}}
  endpoints:
    - {port: metrics, interval: {{ quote .interval }}}
{{- end }}
{{- end }}
