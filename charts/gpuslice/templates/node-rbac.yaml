# The node plugin reads its node's pods, writes one annotation on its Node, and makes events.
# It deletes a borrower that does not give memory back in time.
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "gpuslice.metadata" (list . "gpuslice-node") | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpuslice-node
  labels:
    {{- include "gpuslice.labels" . | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch, delete]
  - apiGroups: [""]
    resources: [nodes]
    verbs: [patch]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
  {{- if .Capabilities.APIVersions.Has "security.openshift.io/v1" }}
  - apiGroups: [security.openshift.io]
    resources: [securitycontextconstraints]
    resourceNames: [privileged]
    verbs: [use]
  {{- end }}
  {{- if .Values.node.audit.evict }}
  - apiGroups: [""]
    resources: [pods/eviction]
    verbs: [create]
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: gpuslice-node
  labels:
    {{- include "gpuslice.labels" . | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: gpuslice-node
subjects:
  - kind: ServiceAccount
    name: gpuslice-node
    namespace: {{ .Release.Namespace | quote }}
---
# RBAC cannot narrow a right to one Node, to one field of it, or to its pods. This does.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gpuslice-node
  labels:
    {{- include "gpuslice.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [nodes]
        operations: [UPDATE]
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [pods]
        operations: [DELETE]
  matchConditions:
    - name: plugin
      expression: request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:gpuslice-node'
  variables:
    - name: node
      expression: request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([])
    - name: deletes
      expression: request.operation == 'DELETE'
    - name: before
      expression: oldObject.metadata.?annotations.orValue({})
    - name: after
      expression: object.metadata.?annotations.orValue({})
  validations:
    - message: the gpuslice plugin may delete only pods that hold slices on its own node
      expression: >-
        !variables.deletes || variables.node == [oldObject.spec.?nodeName.orValue('')]
        && oldObject.spec.?initContainers.orValue([]).exists(container,
          container.?resources.?limits[?'gpuslice.io/slices'].hasValue())
    - message: the gpuslice plugin may change only its own node
      expression: variables.deletes || variables.node == [object.metadata.name]
    - message: the gpuslice plugin may change only the annotation node.gpuslice.io/cards
      expression: >-
        variables.deletes || object.spec == oldObject.spec
        && object.metadata.?labels == oldObject.metadata.?labels
        && object.metadata.?finalizers == oldObject.metadata.?finalizers
        && object.metadata.?ownerReferences == oldObject.metadata.?ownerReferences
        && [variables.before, variables.after].all(names, names.all(name,
          name == 'node.gpuslice.io/cards' || variables.before[?name] == variables.after[?name]))
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: gpuslice-node
  labels:
    {{- include "gpuslice.labels" . | nindent 4 }}
spec:
  policyName: gpuslice-node
  validationActions: [Deny]
