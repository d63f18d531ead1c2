{{- $paths := .Values.node.paths }}
{{- $deviceNodes := eq .Values.driver.handover "device-nodes" }}
{{- if ne $deviceNodes (not (empty .Values.driver.libraryDir)) }}
{{- fail "driver.handover=device-nodes and driver.libraryDir, the host's folder with libcuda.so.1, go together: set both or neither" }}
{{- end -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: gpuslice-node
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "gpuslice.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "gpuslice.selector" "node" | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "gpuslice.selector" "node" | nindent 8 }}
    spec:
      automountServiceAccountToken: false
      {{- with .Values.node.priorityClassName }}
      priorityClassName: {{ quote . }}
      {{- end }}
      {{- with .Values.node.runtimeClassName }}
      runtimeClassName: {{ quote . }}
      {{- end }}
      {{- include "gpuslice.placement" (list . .Values.node) | nindent 6 }}
      containers:
        - name: node
          image: {{ include "gpuslice.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - node
            - --own-pod=$(POD_NAMESPACE)/$(POD_NAME)
            - --slice-size={{ .Values.sliceSize }}
            {{- with .Values.node.holdBack }}
            - --hold-back={{ . }}
            {{- end }}
            - {{ print "--plugin-dir=" $paths.devicePlugins | quote }}
            - {{ print "--pod-resources-dir=" $paths.podResources | quote }}
            - {{ print "--pods-dir=" $paths.pods | quote }}
            - {{ print "--builds-dir=" $paths.builds | quote }}
            {{- if $deviceNodes }}
            - {{ print "--driver-dir=" .Values.driver.libraryDir | quote }}
            - {{ print "--device-dir=" .Values.driver.deviceDir | quote }}
            {{- end }}
          env:
            - name: POD_NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
            - name: POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            # NVIDIA's runtime gives the plugin NVML and every card, with no privilege.
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
            - {name: NVIDIA_DRIVER_CAPABILITIES, value: utility}
          resources:
            {{- toYaml .Values.node.resources | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            # The kubelet's sockets belong to root.
            runAsUser: 0
            runAsGroup: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            # These two let it remove what a pod's users left in the pod's folder.
            capabilities: {drop: [ALL], add: [DAC_OVERRIDE, FOWNER]}
            seccompProfile: {type: RuntimeDefault}
          # Each folder keeps its host path, because the plugin names files in them to the kubelet.
          volumeMounts:
            - {name: device-plugins, mountPath: {{ quote $paths.devicePlugins }}}
            - {name: pod-resources, mountPath: {{ quote $paths.podResources }}, readOnly: true}
            - {name: pods, mountPath: {{ quote $paths.pods }}}
            - {name: builds, mountPath: {{ quote $paths.builds }}}
            {{- if $deviceNodes }}
            - {name: driver, mountPath: {{ quote .Values.driver.libraryDir }}, readOnly: true}
            {{- end }}
      volumes:
        - name: device-plugins
          hostPath: {path: {{ quote $paths.devicePlugins }}, type: Directory}
        - name: pod-resources
          hostPath: {path: {{ quote $paths.podResources }}, type: Directory}
        - name: pods
          hostPath: {path: {{ quote $paths.pods }}, type: DirectoryOrCreate}
        - name: builds
          hostPath: {path: {{ quote $paths.builds }}, type: DirectoryOrCreate}
        {{- if $deviceNodes }}
        - name: driver
          hostPath: {path: {{ quote .Values.driver.libraryDir }}, type: Directory}
        {{- end }}
