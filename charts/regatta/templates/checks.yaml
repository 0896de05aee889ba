{{- if not (regexMatch "^[a-z][-a-z0-9]{0,38}$" .Release.Name) }}
{{- fail "the release's name must start with a letter, and have at most 39 letters, digits and hyphens" }}
{{- end }}
{{- with .Values.etcd }}
{{- if and .external.endpoints (not .external.secretName) }}
{{- fail "etcd.external.secretName must name a Secret with ca.crt, tls.crt and tls.key" }}
{{- end }}
{{- if and (not .external.endpoints) (not .persistence.enabled) (gt (int .replicaCount) 1) }}
{{- fail "several etcd members need etcd.persistence.enabled: one that has lost its data cannot rejoin" }}
{{- end }}
{{- end }}
{{- if and .Values.apiServer.nodePort (eq .Values.apiServer.serviceType "ClusterIP") }}
{{- fail "apiServer.nodePort needs apiServer.serviceType NodePort or LoadBalancer" }}
{{- end }}
{{- if and .Values.externalHub.migrate (not .Values.externalHub.secretName) }}
{{- fail "externalHub.migrate needs externalHub.secretName" }}
{{- end }}
