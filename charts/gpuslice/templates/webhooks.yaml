# The certificate's owner fills in each webhook's caBundle.
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  {{- include "gpuslice.webhooks" . | nindent 2 }}
webhooks:
  {{- if .Values.translate.enabled }}
  # It comes first, and leaves annotations for the next.
  - name: translate.gpuslice.io
    {{- include "gpuslice.webhook" (list . "/translate" "CREATE") | nindent 4 }}
    namespaceSelector:
      matchLabels: {gpuslice.io/translate: "true"}
    matchConditions:
      - name: for-another-tool
        expression: >-
          object.metadata.?annotations.orValue({}).exists(name, name in ['gpu-memory', 'gpu-fraction'] ||
          name.startsWith('nvidia.com/container.') || name.startsWith('kai.scheduler/container.')) ||
          [object.spec.?containers.orValue([]), object.spec.?initContainers.orValue([])].exists(list, list.exists(container,
          container.?resources.?limits.orValue({}).exists(name, name.startsWith('nvidia.com/gpu') ||
          name.startsWith('nvidia.com/mig-') || name == 'aliyun.com/gpu-mem')))
  {{- end }}
  - name: inject.gpuslice.io
    # A second pass covers the containers that later webhooks add.
    reinvocationPolicy: IfNeeded
    {{- include "gpuslice.webhook" (list . "/mutate" "CREATE") | nindent 4 }}
    matchConditions:
      # `kubectl debug --copy-to` keeps the sidecar and drops the annotations.
      - name: annotated-or-copied
        expression: >-
          {{ include "gpuslice.annotated" . }} ||
          object.spec.?initContainers.orValue([]).exists(container, container.name == 'gpuslice')
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata:
  {{- include "gpuslice.webhooks" . | nindent 2 }}
webhooks:
  - name: verify.gpuslice.io
    {{- include "gpuslice.webhook" (list . "/validate" "CREATE") | nindent 4 }}
    matchConditions:
      # Slices that were requested by hand would give the card with no budget.
      - name: annotated-or-requesting
        expression: >-
          {{ include "gpuslice.annotated" . }} ||
          [object.spec.?containers.orValue([]), object.spec.?initContainers.orValue([])].exists(list, list.exists(container,
          container.?resources.?limits.orValue({}).exists(name, name.startsWith('gpuslice.io/') &&
          string(container.resources.limits[name]) != '0')))
  # An annotation that is added to a running pod would promise a budget that nothing enforces.
  - name: update.gpuslice.io
    {{- include "gpuslice.webhook" (list . "/validate" "UPDATE") | nindent 4 }}
    matchConditions:
      - name: annotations-changed
        expression: >-
          [object, oldObject].exists(pod, pod.metadata.?annotations.orValue({}).exists(name,
          name.startsWith('gpuslice.io/') &&
          object.metadata.?annotations[?name] != oldObject.metadata.?annotations[?name]))
