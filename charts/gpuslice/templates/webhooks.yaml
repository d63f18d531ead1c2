# The controller fills in each webhook's caBundle.
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: gpuslice
  labels:
    {{- include "gpuslice.labels" . | nindent 4 }}
webhooks:
  - name: inject.gpuslice.io
    # A second pass covers the containers that later webhooks add.
    reinvocationPolicy: IfNeeded
    {{- include "gpuslice.webhook" (list . "/mutate" "CREATE") | nindent 4 }}
    {{- include "gpuslice.annotated" . | nindent 4 }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata:
  name: gpuslice
  labels:
    {{- include "gpuslice.labels" . | nindent 4 }}
webhooks:
  - name: verify.gpuslice.io
    {{- include "gpuslice.webhook" (list . "/validate" "CREATE") | nindent 4 }}
    {{- include "gpuslice.annotated" . | nindent 4 }}
  # An annotation that is added to a running pod would promise a budget that nothing enforces.
  - name: update.gpuslice.io
    {{- include "gpuslice.webhook" (list . "/validate" "UPDATE") | nindent 4 }}
    matchConditions:
      - name: annotations-changed
        expression: >-
          [object, oldObject].exists(pod, pod.metadata.?annotations.orValue({}).exists(name,
          name.startsWith('gpuslice.io/') &&
          object.metadata.?annotations[?name] != oldObject.metadata.?annotations[?name]))
