{{/* The controller's flags, one a line. */}}
{{- define "gpuslice.controllerFlags" -}}
--listen=0.0.0.0:{{ .Values.controller.port }}
--own-metrics-port={{ .Values.controller.metricsPort }}
{{- if include "gpuslice.certManager" . }}
--certificate-secret=gpuslice-webhooks
{{- else }}
--certificate-lifetime={{ .Values.controller.certificate.lifetime }}
{{- end }}
--slice-size={{ include "gpuslice.size" .Values.sliceSize }}
--image={{ include "gpuslice.image" . }}
--image-pull-policy={{ .Values.image.pullPolicy }}
{{- range .Values.image.pullSecrets }}
--image-pull-secret={{ . }}
{{- end }}
--metrics-port={{ .Values.sidecar.metricsPort }}
--sidecar-resources={{ toJson .Values.sidecar.resources }}
--engine-resources={{ toJson .Values.engine.resources }}
{{- if .Values.monitoring.scrapeAnnotations.enabled }}
--scrape-annotations
{{- end }}
{{- range .Values.pods.tolerations }}
--toleration={{ toJson . }}
{{- end }}
{{- with .Values.pods.runtimeClassName }}
--runtime-class={{ . }}
{{- end }}
{{- if .Values.pods.lend }}
--lend
{{- end }}
--max-priority={{ .Values.pods.maxPriority }}
{{- with .Values.translate }}
{{- if .enabled }}
--aliyun-unit=1{{ .aliyunUnit }}
{{- with .gpuSize }}
--gpu-size={{ include "gpuslice.size" . }}
{{- end }}
{{- with .cardSize }}
--card-size={{ include "gpuslice.size" . }}
{{- end }}
{{- end }}
{{- end }}
--policy={{ .Values.scheduler.policy }}
{{- with .Values.scheduler.maxLimitRatio }}
--max-limit-ratio={{ . }}
{{- end }}
{{- with .Values.scheduler.others }}
{{- if .callingExtender }}
--others-port={{ .port }}
{{- end }}
{{- range .callingExtender }}
--extender-scheduler={{ . }}
{{- end }}
{{- range .singleCard }}
--single-card-scheduler={{ . }}
{{- end }}
{{- end }}
{{- end }}
