# The controller fills this with its certificate. Making it here spares it the right to create Secrets.
apiVersion: v1
kind: Secret
metadata:
  name: gpuslice
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "gpuslice.labels" . | nindent 4 }}
type: Opaque
---
apiVersion: v1
kind: Service
metadata:
  name: gpuslice
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "gpuslice.labels" . | nindent 4 }}
spec:
  selector:
    {{- include "gpuslice.selector" "controller" | nindent 4 }}
  ports:
    - name: https
      port: 443
      targetPort: https
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: gpuslice-controller
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "gpuslice.labels" . | nindent 4 }}
spec:
  replicas: {{ .Values.controller.replicas }}
  selector:
    matchLabels:
      {{- include "gpuslice.selector" "controller" | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "gpuslice.selector" "controller" | nindent 8 }}
    spec:
      serviceAccountName: gpuslice-controller
      {{- include "gpuslice.placement" (list . .Values.controller) | nindent 6 }}
      containers:
        - name: controller
          image: {{ include "gpuslice.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - controller
            - --listen=0.0.0.0:{{ .Values.controller.port }}
            - --slice-size={{ .Values.sliceSize }}
            - {{ print "--image=" (include "gpuslice.image" .) | quote }}
            - --image-pull-policy={{ .Values.image.pullPolicy }}
            {{- range .Values.image.pullSecrets }}
            - {{ print "--image-pull-secret=" . | quote }}
            {{- end }}
            - --metrics-port={{ .Values.sidecar.metricsPort }}
            - {{ print "--sidecar-resources=" (toJson .Values.sidecar.resources) | quote }}
          ports:
            - name: https
              containerPort: {{ .Values.controller.port }}
          readinessProbe:
            httpGet: {scheme: HTTPS, port: https, path: /healthz}
            periodSeconds: 2
          lifecycle:
            # Keeps answering until the Service has stopped sending reviews here.
            preStop:
              sleep: {seconds: 3}
          resources:
            {{- toYaml .Values.controller.resources | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
