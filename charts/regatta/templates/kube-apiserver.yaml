{{- define "regatta.kubeApiserver" -}}
command: [kube-apiserver]
args:
  - --secure-port=5443
  - --advertise-address=$(POD_IP)
  - --endpoint-reconciler-type=none
  - --service-cluster-ip-range=10.96.0.0/12
  - --allow-privileged=true
  - --authorization-mode=Node,RBAC
  - --disable-admission-plugins=StorageObjectInUseProtection,ServiceAccount
  {{- /* MutatingAdmissionPolicy is beta and disabled by default in these versions. */}}
  {{- if regexMatch "^v?1\\.3[45]\\." (toString .Values.apiServer.image.tag) }}
  - --feature-gates=MutatingAdmissionPolicy=true
  - --runtime-config=admissionregistration.k8s.io/v1beta1=true
  {{- end }}
  - --profiling=false
  - --encryption-provider-config=/secrets/encryption.json
  - --client-ca-file=/secrets/ca.crt
  - --tls-cert-file=/secrets/tls.crt
  - --tls-private-key-file=/secrets/tls.key
  - --service-account-issuer=https://kubernetes.default.svc
  - --service-account-key-file=/secrets/service-account.pub
  - --service-account-signing-key-file=/secrets/service-account.key
  - --proxy-client-cert-file=/secrets/front-proxy.crt
  - --proxy-client-key-file=/secrets/front-proxy.key
  - --requestheader-client-ca-file=/secrets/front-proxy-ca.crt
  - --requestheader-allowed-names=front-proxy-client
  - --requestheader-username-headers=X-Remote-User
  - --requestheader-group-headers=X-Remote-Group
  - --requestheader-extra-headers-prefix=X-Remote-Extra-
  {{- /* The pod keeps serving until it is removed from the Service's endpoints, and then closes its watches instead of waiting a minute for them. */}}
  - --shutdown-delay-duration=3s
  - --shutdown-watch-termination-grace-period=2s
  - --shutdown-send-retry-after=true
  {{- with .Values.etcd.external }}
  {{- if .endpoints }}
  - --etcd-servers={{ join "," .endpoints }}
  - --etcd-prefix={{ .keyPrefix }}
  - --etcd-cafile=/etcd/ca.crt
  - --etcd-certfile=/etcd/tls.crt
  - --etcd-keyfile=/etcd/tls.key
volumeMounts:
  - {name: etcd, mountPath: /etcd, readOnly: true}
  {{- else }}
  {{- $members := list }}
  {{- range until (int $.Values.etcd.replicaCount) }}
  {{- $members = append $members (printf "https://%s-etcd-%d.%s:2379" $.Release.Name . (include "regatta.host" (dict "root" $ "part" "etcd"))) }}
  {{- end }}
  - --etcd-servers={{ join "," $members }}
  - --etcd-cafile=/secrets/etcd-ca.crt
  - --etcd-certfile=/secrets/etcd-client.crt
  - --etcd-keyfile=/secrets/etcd-client.key
  {{- end }}
  {{- end }}
env:
  - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
{{ include "regatta.probes" (dict "scheme" "HTTPS" "port" 5443 "live" "/livez?exclude=etcd" "ready" "/readyz") }}
{{- end }}

{{- if not .Values.externalHub.secretName }}
{{- $values := .Values.apiServer }}
{{- $part := dict "root" . "part" "kube-apiserver" "values" $values "secret" "kube-apiserver" "container" (include "regatta.kubeApiserver" .) }}
{{- /* The binary in the official image has this file capability, and cannot be run without it. */}}
{{- $_ := set $part "capabilities" (list "NET_BIND_SERVICE") }}
{{- if .Values.etcd.external.endpoints }}
{{- $_ := set $part "volumes" (list (dict "name" "etcd" "secret" (dict "secretName" .Values.etcd.external.secretName "defaultMode" 0440))) }}
{{- else }}
{{- $_ := set $part "awaits" (printf "%s:2379" (include "regatta.host" (dict "root" . "part" "etcd"))) }}
{{- end }}
apiVersion: v1
kind: Service
metadata: {{- include "regatta.metadata" $part | nindent 2 }}
  annotations: {{ toJson $values.serviceAnnotations }}
spec:
  type: {{ $values.serviceType }}
  selector: {{- include "regatta.selector" $part | nindent 4 }}
  ports:
    - name: https
      port: 5443
      {{- with $values.nodePort }}
      nodePort: {{ . }}
      {{- end }}
---
{{ include "regatta.deployment" $part }}
{{- end }}
