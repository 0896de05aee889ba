{{/* Each template takes a dict with `root`, the chart's context, and `part`, the component name that follows the release name. */}}

{{- define "regatta.selector" -}}
app.kubernetes.io/name: regatta
app.kubernetes.io/instance: {{ .root.Release.Name }}
app.kubernetes.io/component: {{ .part }}
{{- end }}

{{- define "regatta.metadata" -}}
name: {{ .root.Release.Name }}-{{ .part }}{{ .suffix }}
namespace: {{ .root.Release.Namespace }}
labels:
  {{- include "regatta.selector" . | nindent 2 }}
  app.kubernetes.io/managed-by: {{ .root.Release.Service }}
  {{- with .labels }}{{ toYaml . | nindent 2 }}{{ end }}
{{- with .hook }}
annotations:
  helm.sh/hook: {{ . }}
  helm.sh/hook-weight: {{ $.weight | default 0 | quote }}
  helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
  helm.sh/hook-output-log-policy: hook-failed
{{- end }}
{{- end }}

{{- define "regatta.host" -}}
{{ .root.Release.Name }}-{{ .part }}.{{ .root.Release.Namespace }}.svc
{{- end }}

{{- define "regatta.container" -}}
{{- $image := .image | default .root.Values.image -}}
image: {{ printf "%s:%s" $image.repository ($image.tag | default .root.Chart.AppVersion) | quote }}
imagePullPolicy: {{ $image.pullPolicy | default .root.Values.image.pullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
resources: {{ .resources | default (dict "requests" (dict "cpu" "10m" "memory" "32Mi")) | toJson }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL], add: {{ .capabilities | default list | toJson }}}
{{- end }}

{{/*
A pod template. Additional keys:
  values     the component's values
  container  YAML of the component-specific container fields
  secret     the component whose Secret is mounted at /secrets
  account    its ServiceAccount; `token` mounts that account's token
  awaits     a host:port that must accept connections before the container starts
*/}}
{{- define "regatta.pod" -}}
{{- $all := .root.Values }}
{{- $own := .values | default dict }}
{{- $container := fromYaml .container }}
{{- with $container.Error }}{{ fail . }}{{ end }}
{{- $volumes := concat (.volumes | default list) ($own.extraVolumes | default list) }}
{{- $mounts := concat ($container.volumeMounts | default list) ($own.extraVolumeMounts | default list) }}
{{- with .secret }}
{{- $volumes = append $volumes (dict "name" "secrets" "secret" (dict "secretName" (printf "%s-%s" $.root.Release.Name .) "defaultMode" 0440)) }}
{{- $mounts = append $mounts (dict "name" "secrets" "mountPath" "/secrets" "readOnly" true) }}
{{- with $all.externalHub.secretName }}
{{- $volumes = append $volumes (dict "name" "hub" "secret" (dict "secretName" . "defaultMode" 0440)) }}
{{- $mounts = append $mounts (dict "name" "hub" "mountPath" "/hub" "readOnly" true) }}
{{- end }}
{{- end }}
{{- $_ := set $container "volumeMounts" $mounts }}
{{- range $flag, $value := $own.extraArgs }}
{{- /* Helm reads every number in a file as a float, which %v would print as 8e+09. */}}
{{- $_ := set $container "args" (append $container.args (printf "--%s=%s" $flag (ternary $value (toJson $value) (kindIs "string" $value)))) }}
{{- end }}
{{- $_ := set $container "env" (concat ($container.env | default list) ($own.extraEnv | default list)) -}}
metadata:
  labels:
    {{- include "regatta.selector" . | nindent 4 }}
    {{- with $own.podLabels }}{{ toYaml . | nindent 4 }}{{ end }}
  annotations: {{ merge dict (.annotations | default dict) ($own.podAnnotations | default dict) | toJson }}
spec:
  {{- with .account }}
  serviceAccountName: {{ $.root.Release.Name }}-{{ . }}
  {{- end }}
  automountServiceAccountToken: {{ .token | default false }}
  {{- /* Service link variables could be mistaken for etcd's or Regatta's configuration. */}}
  enableServiceLinks: false
  restartPolicy: {{ .restartPolicy | default "Always" }}
  securityContext: {{ toJson $all.podSecurityContext }}
  {{- range $field := list "imagePullSecrets" "nodeSelector" "tolerations" "affinity" "priorityClassName" }}
  {{- with get $own $field | default (get $all $field) }}
  {{ $field }}: {{ toJson . }}
  {{- end }}
  {{- end }}
  {{- if gt (int $own.replicaCount) 1 }}
  topologySpreadConstraints:
    {{- range list "kubernetes.io/hostname" "topology.kubernetes.io/zone" }}
    - topologyKey: {{ . }}
      maxSkew: 1
      whenUnsatisfiable: ScheduleAnyway
      labelSelector:
        matchLabels: {{- include "regatta.selector" $ | nindent 10 }}
    {{- end }}
  {{- end }}
  {{- if or .awaits $own.extraInitContainers }}
  initContainers:
    {{- with $own.extraInitContainers }}{{ toYaml . | nindent 4 }}{{ end }}
    {{- with .awaits }}
    - name: await
      args: [await-port, {{ quote . }}]
      {{- include "regatta.container" (dict "root" $.root) | nindent 6 }}
    {{- end }}
  {{- end }}
  containers:
    - name: {{ .part }}
      {{- include "regatta.container" (dict "root" .root "image" $own.image "resources" $own.resources "capabilities" .capabilities) | nindent 6 }}
      {{- toYaml $container | nindent 6 }}
  volumes: {{ toJson $volumes }}
{{- end }}

{{/* A container's probes, from `scheme`, `port` and the paths `ready` and `live`. Without `live`, liveness is a TCP check. */}}
{{- define "regatta.probes" -}}
{{- $live := printf "tcpSocket: {port: %d}" .port }}
{{- with .live }}{{ $live = printf "httpGet: {scheme: %s, port: %d, path: %q}" $.scheme $.port . }}{{ end -}}
startupProbe:
  {{ $live }}
  periodSeconds: 1
  timeoutSeconds: 5
  failureThreshold: 600
livenessProbe:
  {{ $live }}
  timeoutSeconds: 15
  failureThreshold: 8
readinessProbe:
  httpGet: {scheme: {{ .scheme }}, port: {{ .port }}, path: {{ quote .ready }}}
  periodSeconds: 1
  timeoutSeconds: 10
  failureThreshold: 5
{{- end }}

{{- define "regatta.budget" -}}
{{- if gt (int .values.replicaCount) 1 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "regatta.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "regatta.selector" . | nindent 6 }}
{{- end }}
{{- end }}

{{/* Takes the same arguments as regatta.pod. */}}
{{- define "regatta.deployment" -}}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "regatta.metadata" . | nindent 2 }}
spec:
  replicas: {{ .values.replicaCount }}
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {{- include "regatta.selector" . | nindent 6 }}
  template: {{- include "regatta.pod" . | nindent 4 }}
{{- include "regatta.budget" . }}
{{- end }}

{{/* The next two templates take the chart's context. */}}
{{- define "regatta.hubAddress" -}}
{{ if not .Values.externalHub.secretName }}{{ include "regatta.host" (dict "root" . "part" "kube-apiserver") }}:5443{{ end }}
{{- end }}

{{- define "regatta.kubeconfig" -}}
{{ if .Values.externalHub.secretName }}/hub/{{ .Values.externalHub.key }}{{ else }}/secrets/kubeconfig{{ end }}
{{- end }}
