apiVersion: v1
kind: ConfigMap
metadata: {name: shop}
data: {version: "{{ .Values.version }}"}
---
apiVersion: v1
kind: Secret
metadata: {name: shop}
stringData: {password: "example-{{ .Values.version }}"}
---
apiVersion: shop.test.example/v1
kind: Till
metadata: {name: shop}
spec: {version: "{{ .Values.version }}"}
---
apiVersion: v1
kind: Service
metadata: {name: shop}
spec: {selector: {app: shop}, ports: [{port: 80}]}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata: {name: shop}
spec: {defaultBackend: {service: {name: shop, port: {number: 80}}}}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: shop}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: shop}
rules: [{apiGroups: [""], resources: [configmaps], verbs: [get]}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: shop}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: shop}
subjects: [{kind: ServiceAccount, name: shop}]
