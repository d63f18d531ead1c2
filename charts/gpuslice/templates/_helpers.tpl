{{/* Objects have fixed names: the resources and annotations are the cluster's, so it has one install. */}}

{{- define "gpuslice.image" -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end }}

{{- define "gpuslice.labels" -}}
app.kubernetes.io/name: gpuslice
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
{{- end }}

{{/* Takes the root and the name of an object in the release's namespace. */}}
{{- define "gpuslice.metadata" -}}
name: {{ index . 1 }}
namespace: {{ (index . 0).Release.Namespace | quote }}
labels:
  {{- include "gpuslice.labels" (index . 0) | nindent 2 }}
{{- end }}

{{/* A pod's annotations for a plain Prometheus. Takes the root and the port. */}}
{{- define "gpuslice.scrape" -}}
{{- if (index . 0).Values.monitoring.scrapeAnnotations.enabled -}}
annotations:
  prometheus.io/scrape: "true"
  prometheus.io/port: {{ index . 1 | quote }}
{{- end }}
{{- end }}

{{/* Takes the component's name. */}}
{{- define "gpuslice.selector" -}}
app.kubernetes.io/name: gpuslice
app.kubernetes.io/component: {{ . }}
{{- end }}

{{/* Where a pod runs and how it pulls. Takes the root and the component's values. */}}
{{- define "gpuslice.placement" -}}
{{- $root := index . 0 }}
{{- $component := index . 1 -}}
nodeSelector:
  {{- merge (dict) $component.nodeSelector (dict "kubernetes.io/os" "linux" "kubernetes.io/arch" "amd64") | toYaml | nindent 2 }}
{{- with $component.tolerations }}
tolerations:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- with $root.Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- end }}

{{/* The metadata of both webhook configurations. */}}
{{- define "gpuslice.webhooks" -}}
name: gpuslice
labels:
  {{- include "gpuslice.labels" . | nindent 2 }}
{{- if include "gpuslice.certManager" . }}
annotations:
  cert-manager.io/inject-ca-from: {{ print .Release.Namespace "/gpuslice-authority" | quote }}
{{- end }}
{{- end }}

{{/* What the webhooks have in common. Takes the root, the path and the operation. */}}
{{- define "gpuslice.webhook" -}}
admissionReviewVersions: [v1]
sideEffects: None
failurePolicy: Fail
timeoutSeconds: 10
clientConfig:
  service:
    name: gpuslice
    namespace: {{ (index . 0).Release.Namespace | quote }}
    path: {{ index . 1 }}
rules:
  - apiGroups: [""]
    apiVersions: [v1]
    resources: [pods]
    operations: [{{ index . 2 }}]
{{- end }}

{{/* The API server tests this itself, so other pods start whether or not the controller is up. */}}
{{- define "gpuslice.annotated" -}}
object.metadata.?annotations.orValue({}).exists(name, name.startsWith('gpuslice.io/'))
{{- end }}

{{/* Not empty if cert-manager owns the webhooks' certificate. */}}
{{- define "gpuslice.certManager" -}}
{{ if eq .Values.controller.certificate.owner "cert-manager" }}true{{ end }}
{{- end }}

{{/* A container's, which passes the restricted Pod Security level. */}}
{{- define "gpuslice.restricted" -}}
runAsNonRoot: true
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
capabilities: {drop: [ALL]}
seccompProfile: {type: RuntimeDefault}
{{- end }}

{{/* A size in MiB or GiB, spelt in any way that annotations accept, as a quantity. */}}
{{- define "gpuslice.size" -}}
{{ regexFind "^[0-9]+" . }}{{ contains "g" (lower .) | ternary "Gi" "Mi" }}
{{- end }}
