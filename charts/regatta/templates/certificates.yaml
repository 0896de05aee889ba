{{- /*
The Secrets are created by a Job and are not part of the release, so no upgrade, rollback or uninstall loses the keys.
The Job runs as a hook before each change, with its own RBAC objects because the release's do not exist yet.
A CronJob runs it on a schedule.
*/}}
{{- define "regatta.renew" -}}
args:
  - renew-certificates
  - --prefix={{ .Release.Name }}
  - --namespace={{ .Release.Namespace }}
  - --cluster-domain={{ .Values.clusterDomain }}
  - --validity={{ .Values.certificates.validity }}
  - --etcd-members={{ if or .Values.etcd.external.endpoints .Values.externalHub.secretName }}0{{ else }}{{ .Values.etcd.replicaCount }}{{ end }}
  {{- range .Values.certificates.extraNames }}
  - {{ printf "--extra-name=%s" . | quote }}
  {{- end }}
{{- end }}

{{- $secrets := list }}
{{- range list "keys" "admin" "etcd" "kube-apiserver" "kube-controller-manager" "apiserver" "controller-manager" }}
{{- $secrets = append $secrets (printf "%s-%s" $.Release.Name .) }}
{{- end }}
{{- range $name, $hook := dict "certificates" "" "prepare" "pre-install,pre-upgrade,pre-rollback" }}
{{- $part := dict "root" $ "part" $name "hook" $hook "account" $name "token" true "restartPolicy" "Never" "container" (include "regatta.renew" $) }}
---
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "regatta.metadata" $part | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- include "regatta.metadata" $part | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [secrets], verbs: [create]}
  - {apiGroups: [""], resources: [secrets], verbs: [get, update], resourceNames: {{ toJson $secrets }}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{- include "regatta.metadata" $part | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $.Release.Name }}-{{ $name }}}
subjects:
  - {kind: ServiceAccount, namespace: {{ $.Release.Namespace }}, name: {{ $.Release.Name }}-{{ $name }}}
---
apiVersion: batch/v1
{{- if $hook }}
kind: Job
metadata: {{- include "regatta.metadata" (set $part "weight" 1) | nindent 2 }}
spec:
  backoffLimit: 1
  template: {{- include "regatta.pod" $part | nindent 4 }}
{{- else }}
kind: CronJob
metadata: {{- include "regatta.metadata" $part | nindent 2 }}
spec:
  schedule: {{ quote $.Values.certificates.schedule }}
  concurrencyPolicy: Forbid
  successfulJobsHistoryLimit: 1
  jobTemplate:
    spec:
      activeDeadlineSeconds: 3600
      template: {{- include "regatta.pod" $part | nindent 8 }}
{{- end }}
{{- end }}
