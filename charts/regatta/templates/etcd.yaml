{{- define "regatta.etcd" -}}
{{- $service := include "regatta.host" (dict "root" . "part" "etcd") }}
{{- $peers := list }}
{{- range until (int .Values.etcd.replicaCount) }}
{{- $name := printf "%s-etcd-%d" $.Release.Name . }}
{{- $peers = append $peers (printf "%s=https://%s.%s:2380" $name $name $service) }}
{{- end -}}
command: [etcd]
args:
  - --name=$(POD_NAME)
  - --data-dir=/var/lib/etcd/data
  - --logger=zap
  - --quota-backend-bytes=4294967296
  - --initial-cluster={{ join "," $peers }}
  - --initial-advertise-peer-urls=https://$(POD_NAME).{{ $service }}:2380
  - --advertise-client-urls=https://$(POD_NAME).{{ $service }}:2379
  - --listen-client-urls=https://0.0.0.0:2379
  - --listen-peer-urls=https://0.0.0.0:2380
  - --listen-metrics-urls=http://0.0.0.0:2381
  {{- range list "" "peer-" }}
  - --{{ . }}client-cert-auth=true
  - --{{ . }}trusted-ca-file=/secrets/etcd-ca.crt
  - --{{ . }}cert-file=/secrets/tls.crt
  - --{{ . }}key-file=/secrets/tls.key
  {{- end }}
env:
  - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
ports:
  - {name: metrics, containerPort: 2381}
volumeMounts:
  - {name: data, mountPath: /var/lib/etcd}
{{- /* A restart does not help a member that is waiting for quorum, so only the readiness probe checks quorum. */}}
{{ include "regatta.probes" (dict "scheme" "HTTP" "port" 2381 "ready" "/health") }}
{{- end }}

{{- if not (or .Values.etcd.external.endpoints .Values.externalHub.secretName) }}
{{- $storage := .Values.etcd.persistence }}
{{- $part := dict "root" . "part" "etcd" "values" .Values.etcd "secret" "etcd" "container" (include "regatta.etcd" .) }}
{{- if not $storage.enabled }}
{{- $_ := set $part "volumes" (list (dict "name" "data" "emptyDir" dict)) }}
{{- end }}
apiVersion: v1
kind: Service
metadata: {{- include "regatta.metadata" $part | nindent 2 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{- include "regatta.selector" $part | nindent 4 }}
  ports:
    - {name: client, port: 2379}
    - {name: peer, port: 2380}
    - {name: metrics, port: 2381}
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {{- include "regatta.metadata" $part | nindent 2 }}
spec:
  replicas: {{ .Values.etcd.replicaCount }}
  serviceName: {{ .Release.Name }}-etcd
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{- include "regatta.selector" $part | nindent 6 }}
  template: {{- include "regatta.pod" $part | nindent 4 }}
  {{- if $storage.enabled }}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources: {requests: {storage: {{ quote $storage.size }}}}
        {{- with $storage.storageClass }}
        storageClassName: {{ quote . }}
        {{- end }}
  {{- end }}
{{- include "regatta.budget" $part }}
{{- end }}
