{{- $certManager := include "gpuslice.certManager" . -}}
# The account of the controller's pods, and so of the scheduler in them.
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "gpuslice.metadata" (list . "gpuslice-controller") | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "gpuslice.metadata" (list . "gpuslice-controller") | nindent 2 }}
rules:
  - apiGroups: [""]
    resources: [secrets]
    {{- if $certManager }}
    resourceNames: [gpuslice-webhooks]
    verbs: [get]
    {{- else }}
    resourceNames: [gpuslice]
    verbs: [get, update]
    {{- end }}
  {{- if .Values.scheduler.others.callingExtender }}
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [gpuslice-extender]
    verbs: [get, update]
  {{- end }}
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [gpuslice]
    verbs: [get, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "gpuslice.metadata" (list . "gpuslice-controller") | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: gpuslice-controller
subjects:
  - kind: ServiceAccount
    name: gpuslice-controller
    namespace: {{ .Release.Namespace | quote }}
{{- /* Kubernetes keeps these two roles in step with its scheduler. */}}
{{- $roles := dict "gpuslice-scheduler" "system:kube-scheduler" "gpuslice-volume-scheduler" "system:volume-scheduler" }}
{{- $_ := set $roles "gpuslice-controller" "gpuslice-controller" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpuslice-controller
  labels:
    {{- include "gpuslice.labels" . | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: [namespaces, limitranges]
    verbs: [list, watch]
  # Preemption evicts, so that disruption budgets hold. The scheduler's role lets it delete any pod already.
  - apiGroups: [""]
    resources: [pods/eviction]
    verbs: [create]
  {{- if not $certManager }}
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations, validatingwebhookconfigurations]
    resourceNames: [gpuslice]
    verbs: [get, patch]
  {{- end }}
{{- range $binding, $role := $roles }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $binding }}
  labels:
    {{- include "gpuslice.labels" $ | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: {{ $role }}
subjects:
  - kind: ServiceAccount
    name: gpuslice-controller
    namespace: {{ $.Release.Namespace | quote }}
{{- end }}
