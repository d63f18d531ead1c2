{{- $paths := .Values.node.paths }}
{{- $audit := .Values.node.audit }}
{{- $driver := .Values.driver }}
{{- if and (eq $driver.handover "device-nodes") (not $driver.libraryDir) }}
{{- fail "driver.handover=device-nodes needs driver.libraryDir, the host's folder with libcuda.so.1" }}
{{- end }}
{{- if and (eq $driver.handover "nvidia-runtime") $driver.libraryDir }}
{{- fail "NVIDIA's runtime takes no driver.libraryDir: leave it empty, or set driver.handover=device-nodes" }}
{{- end }}
{{- if and (ne $driver.handover "nvidia-runtime") $driver.runtimeKind }}
{{- fail "driver.runtimeKind is for NVIDIA's runtime: leave it empty, or set driver.handover=nvidia-runtime" }}
{{- end }}
{{- if and (ne $driver.handover "device-nodes") $driver.smi }}
{{- fail "driver.smi is for driver.handover=device-nodes: the other ways bring nvidia-smi with them" }}
{{- end }}
{{- $runtime := eq $driver.handover "nvidia-runtime" }}
{{- if and $audit.evict (not $audit.enabled) }}
{{- fail "node.audit.evict needs node.audit.enabled" }}
{{- end }}
{{- $scrape := include "gpuslice.scrape" (list . .Values.node.metricsPort) | fromYaml -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "gpuslice.metadata" (list . "gpuslice-node") | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "gpuslice.selector" "node" | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "gpuslice.selector" "node" | nindent 8 }}
      {{- with merge (dict) .Values.node.podAnnotations ($scrape.annotations | default dict) }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: gpuslice-node
      {{- if $audit.enabled }}
      # NVML lists only the processes that its caller can see.
      hostPID: true
      {{- end }}
      {{- with .Values.node.priorityClassName }}
      priorityClassName: {{ quote . }}
      {{- end }}
      {{- with .Values.node.runtimeClassName }}
      runtimeClassName: {{ quote . }}
      {{- end }}
      {{- include "gpuslice.placement" (list . .Values.node) | nindent 6 }}
      # The plugin keeps the driver open, so it leaves while the GPU Operator changes the driver or MIG.
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions:
                  - key: nvidia.com/gpu.deploy.client
                    operator: NotIn
                    values: [paused-for-driver-upgrade, paused-for-mig-change]
      containers:
        - name: node
          image: {{ include "gpuslice.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - node
            - --own-pod=$(POD_NAMESPACE)/$(POD_NAME)
            - --node-name=$(NODE_NAME)
            - --metrics-port={{ .Values.node.metricsPort }}
            - --recover-after={{ .Values.node.health.recoverAfter }}
            - --return-within={{ .Values.node.returnWithin }}
            {{- if not $audit.enabled }}
            - --no-audit
            {{- else if $audit.evict }}
            - --evict-after={{ $audit.grace }}
            {{- end }}
            - --slice-size={{ include "gpuslice.size" .Values.sliceSize }}
            {{- with .Values.node.holdBack }}
            - --hold-back={{ include "gpuslice.size" . }}
            {{- end }}
            - {{ print "--plugin-dir=" $paths.devicePlugins | quote }}
            - {{ print "--pod-resources-dir=" $paths.podResources | quote }}
            - {{ print "--pods-dir=" $paths.pods | quote }}
            - {{ print "--builds-dir=" $paths.builds | quote }}
            {{- if $driver.libraryDir }}
            - {{ print "--driver-dir=" $driver.libraryDir | quote }}
            {{- end }}
            - {{ print "--device-dir=" $driver.deviceDir | quote }}
            {{- if $runtime }}
            - --device-view=/run/host-devices
            {{- end }}
            {{- with $driver.smi }}
            - {{ print "--smi=" . | quote }}
            {{- end }}
            {{- with $driver.runtimeKind }}
            - {{ print "--runtime-kind=" . | quote }}
            {{- end }}
            {{- if eq $driver.handover "cdi" }}
            - {{ print "--cdi-kind=" $driver.cdiKind | quote }}
            {{- end }}
          ports:
            - {name: metrics, containerPort: {{ .Values.node.metricsPort }}}
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - name: POD_NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
            - name: POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            # NVIDIA's runtime gives the plugin NVML and every card, with no privilege.
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
            - {name: NVIDIA_DRIVER_CAPABILITIES, value: utility}
          # Both fail while no card answers. Only a new container gets the files of a new driver.
          readinessProbe:
            httpGet: {port: metrics, path: /healthz}
            periodSeconds: 2
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {port: metrics, path: /healthz}
            timeoutSeconds: 10
            failureThreshold: 12
          resources:
            {{- toYaml .Values.node.resources | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            # The kubelet's sockets belong to root.
            runAsUser: 0
            runAsGroup: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            # The first two let it read and remove what a pod's users left in the pod's folder. KILL lets it end
            # a borrower that keeps its owner's memory, which it can see only in the host's pid namespace.
            capabilities: {drop: [ALL], add: [DAC_OVERRIDE, FOWNER{{ if $audit.enabled }}, KILL{{ end }}]}
            seccompProfile: {type: RuntimeDefault}
            {{- with .Values.node.seLinuxType }}
            # With no categories, so that every pod can read the files that the plugin makes for it.
            seLinuxOptions: {type: {{ quote . }}, level: s0}
            {{- end }}
          # Each folder keeps its host path, because the plugin names files in them to the kubelet.
          volumeMounts:
            - {name: device-plugins, mountPath: {{ quote $paths.devicePlugins }}}
            - {name: pod-resources, mountPath: {{ quote $paths.podResources }}, readOnly: true}
            - {name: pods, mountPath: {{ quote $paths.pods }}}
            - {name: builds, mountPath: {{ quote $paths.builds }}}
            {{- if $driver.libraryDir }}
            - {name: driver, mountPath: {{ quote $driver.libraryDir }}, readOnly: true}
            {{- end }}
            {{- if $runtime }}
            - {name: devices, mountPath: /run/host-devices, readOnly: true}
            {{- end }}
            # Says "all" to a runtime that distrusts the variable, as Bottlerocket's does.
            - {name: all-cards, mountPath: /var/run/nvidia-container-devices/all}
            {{- if $driver.smi }}
            # The kubelet then reports a wrong path here, and not at every pod.
            - {name: smi, mountPath: /run/nvidia-smi, readOnly: true}
            {{- end }}
      volumes:
        - name: all-cards
          hostPath: {path: /dev/null}
        {{- if $runtime }}
        - name: devices
          hostPath: {path: {{ quote $driver.deviceDir }}, type: Directory}
        {{- end }}
        {{- with $driver.smi }}
        - name: smi
          hostPath: {path: {{ quote . }}, type: File}
        {{- end }}
        - name: device-plugins
          hostPath: {path: {{ quote $paths.devicePlugins }}, type: Directory}
        - name: pod-resources
          hostPath: {path: {{ quote $paths.podResources }}, type: Directory}
        - name: pods
          hostPath: {path: {{ quote $paths.pods }}, type: DirectoryOrCreate}
        - name: builds
          hostPath: {path: {{ quote $paths.builds }}, type: DirectoryOrCreate}
        {{- if $driver.libraryDir }}
        - name: driver
          hostPath: {path: {{ quote $driver.libraryDir }}, type: Directory}
        {{- end }}
