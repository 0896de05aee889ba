{{- /*
`regatta init` runs twice. The servers cannot be ready before it has run, so the first is an ordinary Job: as a hook it
would wait for them under `helm --wait`. The second is a hook, which writes nothing and blocks Helm until the hub is ready.
*/}}
{{- define "regatta.init" -}}
args:
  {{- if .Values.externalHub.migrate }}
  - migrate
  {{- range .Values.externalHub.migrateArgs }}
  - {{ quote . }}
  {{- end }}
  {{- else }}
  - init
  - --allow-downgrade
  {{- end }}
  - --kubeconfig={{ include "regatta.kubeconfig" . }}
  - --apiserver-url=https://{{ include "regatta.host" (dict "root" . "part" "apiserver") }}:443
  - --apiserver-ca-file=/secrets/ca.crt
  - --wait=4m
{{- end }}

{{- $jobs := dict "init" "" "verify" "post-install,post-upgrade,post-rollback" }}
{{- /* Two migrations must not run concurrently, and the controller manager is not ready until this one has finished. */}}
{{- if .Values.externalHub.migrate }}{{ $jobs = dict "migrate" "" }}{{ end }}
{{- range $name, $hook := $jobs }}
{{- $part := dict "root" $ "part" $name "hook" $hook "secret" "admin" "restartPolicy" "Never" "container" (include "regatta.init" $) }}
{{- $pod := include "regatta.pod" $part }}
{{- if not $hook }}
{{- /* A Job is immutable, and under `helm template` the revision is always 1. */}}
{{- $_ := set $part "suffix" (printf "-%s" (printf "%d%s" $.Release.Revision $pod | sha256sum | trunc 8)) }}
{{- end }}
---
apiVersion: batch/v1
kind: Job
metadata: {{- include "regatta.metadata" $part | nindent 2 }}
spec:
  backoffLimit: {{ if $hook }}1{{ else }}20{{ end }}
  template: {{- $pod | nindent 4 }}
{{- end }}
