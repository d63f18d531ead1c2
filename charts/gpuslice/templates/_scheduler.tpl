{{/* The stock scheduler. It shares a pod with the extender, so no other pod can reach the port that binds. */}}
{{- define "gpuslice.schedulerContainer" -}}
{{- $image := .Values.scheduler.image -}}
{{- /* A cloud's version, such as v1.34.1-eks-113cf36, is no tag of Kubernetes' own image. */ -}}
{{- $cluster := semver .Capabilities.KubeVersion.Version -}}
- name: scheduler
  image: {{ printf "%s:%s" $image.repository ($image.tag | default (printf "v%d.%d.%d" $cluster.Major $cluster.Minor $cluster.Patch)) | quote }}
  imagePullPolicy: {{ $image.pullPolicy }}
  command: [kube-scheduler]
  args:
    - --config=/etc/gpuslice/scheduler.yaml
    # It then starts while the API server is down, and needs no rights in kube-system.
    - --authentication-skip-lookup
  livenessProbe:
    httpGet: {scheme: HTTPS, port: 10259, path: /healthz}
    timeoutSeconds: 10
    failureThreshold: 6
  resources:
    {{- toYaml .Values.scheduler.resources | nindent 4 }}
  terminationMessagePolicy: FallbackToLogsOnError
  securityContext:
    {{- /* OpenShift chooses the user, and refuses any other. */}}
    {{- if not (.Capabilities.APIVersions.Has "security.openshift.io/v1") }}
    runAsUser: 65532
    {{- end }}
    {{- include "gpuslice.restricted" . | nindent 4 }}
  volumeMounts:
    - {name: scheduler, mountPath: /etc/gpuslice, readOnly: true}
{{- end }}

{{- define "gpuslice.schedulerConfiguration" -}}
apiVersion: kubescheduler.config.k8s.io/v1
kind: KubeSchedulerConfiguration
leaderElection:
  resourceNamespace: {{ .Release.Namespace | quote }}
  resourceName: gpuslice
# By default it stops at a sample of the nodes, in which the extender may find no room though others have it.
percentageOfNodesToScore: 100
profiles:
  - schedulerName: gpuslice
    plugins:
      score:
        disabled: [{name: NodeResourcesBalancedAllocation}]
    pluginConfig:
      - name: NodeResourcesFit
        args:
          scoringStrategy:
            type: {{ eq .Values.scheduler.policy "pack" | ternary "MostAllocated" "LeastAllocated" }}
            resources: [{name: gpuslice.io/slices, weight: 1}]
      # A pod's own constraints hold. The built-in ones spread by node, and the extender spreads replicas by card.
      - name: PodTopologySpread
        args: {defaultingType: List}
extenders:
  - urlPrefix: http://127.0.0.1:19480
    filterVerb: filter
    prioritizeVerb: prioritize
    preemptVerb: preempt
    bindVerb: bind
    weight: 2
    nodeCacheCapable: true
    httpTimeout: 30s
    managedResources: [{name: gpuslice.io/slices}]
{{- end }}
