# The controller may touch its own Secret and webhook configurations, and nothing else.
# The node plugin talks only to the kubelet, and has no account.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: gpuslice-controller
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "gpuslice.labels" . | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: gpuslice-controller
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "gpuslice.labels" . | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [gpuslice]
    verbs: [get, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: gpuslice-controller
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "gpuslice.labels" . | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: gpuslice-controller
subjects:
  - kind: ServiceAccount
    name: gpuslice-controller
    namespace: {{ .Release.Namespace | quote }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpuslice-controller
  labels:
    {{- include "gpuslice.labels" . | nindent 4 }}
rules:
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations, validatingwebhookconfigurations]
    resourceNames: [gpuslice]
    verbs: [get, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: gpuslice-controller
  labels:
    {{- include "gpuslice.labels" . | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: gpuslice-controller
subjects:
  - kind: ServiceAccount
    name: gpuslice-controller
    namespace: {{ .Release.Namespace | quote }}
