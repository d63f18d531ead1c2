# Rendered from charts/gpuslice with its default values, by e2e/cluster/lint --fix.
apiVersion: v1
kind: Namespace
metadata:
  name: gpuslice
  labels:
    # The node plugin mounts folders of the host.
    pod-security.kubernetes.io/enforce: privileged
---
# Source: gpuslice/templates/controller.yaml
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: gpuslice-controller
  namespace: "gpuslice"
  labels:
    app.kubernetes.io/name: gpuslice
    app.kubernetes.io/version: "0.1.0"
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: gpuslice
      app.kubernetes.io/component: controller

---
# Source: gpuslice/templates/node-rbac.yaml
# The node plugin reads its node's pods, writes one annotation on its Node, and makes events.
# It deletes a borrower that does not give memory back in time.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: gpuslice-node
  namespace: "gpuslice"
  labels:
    app.kubernetes.io/name: gpuslice
    app.kubernetes.io/version: "0.1.0"
---
# Source: gpuslice/templates/rbac.yaml
# The account of the controller's pods, and so of the scheduler in them.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: gpuslice-controller
  namespace: "gpuslice"
  labels:
    app.kubernetes.io/name: gpuslice
    app.kubernetes.io/version: "0.1.0"
---
# Source: gpuslice/templates/certificates.yaml
# The controller fills this with a certificate. Making it here spares it the right to create Secrets.
apiVersion: v1
kind: Secret
metadata:
  name: gpuslice
  namespace: "gpuslice"
  labels:
    app.kubernetes.io/name: gpuslice
    app.kubernetes.io/version: "0.1.0"
type: Opaque

---
# Source: gpuslice/templates/scheduler.yaml
apiVersion: v1
kind: ConfigMap
metadata:
  name: gpuslice-scheduler
  namespace: "gpuslice"
  labels:
    app.kubernetes.io/name: gpuslice
    app.kubernetes.io/version: "0.1.0"
data:
  scheduler.yaml: |
    apiVersion: kubescheduler.config.k8s.io/v1
    kind: KubeSchedulerConfiguration
    leaderElection:
      resourceNamespace: "gpuslice"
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
                type: MostAllocated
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
---
# Source: gpuslice/templates/node-rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpuslice-node
  labels:
    app.kubernetes.io/name: gpuslice
    app.kubernetes.io/version: "0.1.0"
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
---
# Source: gpuslice/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpuslice-controller
  labels:
    app.kubernetes.io/name: gpuslice
    app.kubernetes.io/version: "0.1.0"
rules:
  - apiGroups: [""]
    resources: [namespaces, limitranges]
    verbs: [list, watch]
  # Preemption evicts, so that disruption budgets hold. The scheduler's role lets it delete any pod already.
  - apiGroups: [""]
    resources: [pods/eviction]
    verbs: [create]
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations, validatingwebhookconfigurations]
    resourceNames: [gpuslice]
    verbs: [get, patch]
---
# Source: gpuslice/templates/node-rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: gpuslice-node
  labels:
    app.kubernetes.io/name: gpuslice
    app.kubernetes.io/version: "0.1.0"
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: gpuslice-node
subjects:
  - kind: ServiceAccount
    name: gpuslice-node
    namespace: "gpuslice"
---
# Source: gpuslice/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: gpuslice-controller
  labels:
    app.kubernetes.io/name: gpuslice
    app.kubernetes.io/version: "0.1.0"
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: gpuslice-controller
subjects:
  - kind: ServiceAccount
    name: gpuslice-controller
    namespace: "gpuslice"
---
# Source: gpuslice/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: gpuslice-scheduler
  labels:
    app.kubernetes.io/name: gpuslice
    app.kubernetes.io/version: "0.1.0"
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: system:kube-scheduler
subjects:
  - kind: ServiceAccount
    name: gpuslice-controller
    namespace: "gpuslice"
---
# Source: gpuslice/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: gpuslice-volume-scheduler
  labels:
    app.kubernetes.io/name: gpuslice
    app.kubernetes.io/version: "0.1.0"
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: system:volume-scheduler
subjects:
  - kind: ServiceAccount
    name: gpuslice-controller
    namespace: "gpuslice"

---
# Source: gpuslice/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: gpuslice-controller
  namespace: "gpuslice"
  labels:
    app.kubernetes.io/name: gpuslice
    app.kubernetes.io/version: "0.1.0"
rules:
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [gpuslice]
    verbs: [get, update]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [gpuslice]
    verbs: [get, update]
---
# Source: gpuslice/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: gpuslice-controller
  namespace: "gpuslice"
  labels:
    app.kubernetes.io/name: gpuslice
    app.kubernetes.io/version: "0.1.0"
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: gpuslice-controller
subjects:
  - kind: ServiceAccount
    name: gpuslice-controller
    namespace: "gpuslice"
---
# Source: gpuslice/templates/controller.yaml
apiVersion: v1
kind: Service
metadata:
  name: gpuslice
  namespace: "gpuslice"
  labels:
    app.kubernetes.io/name: gpuslice
    app.kubernetes.io/version: "0.1.0"
spec:
  selector:
    app.kubernetes.io/name: gpuslice
    app.kubernetes.io/component: controller
  ports:
    - name: https
      port: 443
      targetPort: https
---
# Source: gpuslice/templates/node.yaml
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: gpuslice-node
  namespace: "gpuslice"
  labels:
    app.kubernetes.io/name: gpuslice
    app.kubernetes.io/version: "0.1.0"
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: gpuslice
      app.kubernetes.io/component: node
  template:
    metadata:
      labels:
        app.kubernetes.io/name: gpuslice
        app.kubernetes.io/component: node
    spec:
      serviceAccountName: gpuslice-node
      # NVML lists only the processes that its caller can see.
      hostPID: true
      priorityClassName: "system-node-critical"
      nodeSelector:
        gpuslice.io/enabled: "true"
        kubernetes.io/arch: amd64
        kubernetes.io/os: linux
      tolerations:
        - key: nvidia.com/gpu
          operator: Exists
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
          image: "gpuslice:0.1.0"
          imagePullPolicy: IfNotPresent
          args:
            - node
            - --own-pod=$(POD_NAMESPACE)/$(POD_NAME)
            - --node-name=$(NODE_NAME)
            - --metrics-port=19478
            - --recover-after=5m
            - --return-within=20s
            - --slice-size=256Mi
            - "--plugin-dir=/var/lib/kubelet/device-plugins"
            - "--pod-resources-dir=/var/lib/kubelet/pod-resources"
            - "--pods-dir=/run/gpuslice-pods"
            - "--builds-dir=/var/lib/gpuslice"
            - "--device-dir=/dev"
            - --device-view=/run/host-devices
          ports:
            - {name: metrics, containerPort: 19478}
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
            limits:
              memory: 128Mi
            requests:
              cpu: 100m
              memory: 64Mi
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            # The kubelet's sockets belong to root.
            runAsUser: 0
            runAsGroup: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            # The first two let it read and remove what a pod's users left in the pod's folder. KILL lets it end
            # a borrower that keeps its owner's memory, which it can see only in the host's pid namespace.
            capabilities: {drop: [ALL], add: [DAC_OVERRIDE, FOWNER, KILL]}
            seccompProfile: {type: RuntimeDefault}
          # Each folder keeps its host path, because the plugin names files in them to the kubelet.
          volumeMounts:
            - {name: device-plugins, mountPath: "/var/lib/kubelet/device-plugins"}
            - {name: pod-resources, mountPath: "/var/lib/kubelet/pod-resources", readOnly: true}
            - {name: pods, mountPath: "/run/gpuslice-pods"}
            - {name: builds, mountPath: "/var/lib/gpuslice"}
            - {name: devices, mountPath: /run/host-devices, readOnly: true}
            # Says "all" to a runtime that distrusts the variable, as Bottlerocket's does.
            - {name: all-cards, mountPath: /var/run/nvidia-container-devices/all}
      volumes:
        - name: all-cards
          hostPath: {path: /dev/null}
        - name: devices
          hostPath: {path: "/dev", type: Directory}
        - name: device-plugins
          hostPath: {path: "/var/lib/kubelet/device-plugins", type: Directory}
        - name: pod-resources
          hostPath: {path: "/var/lib/kubelet/pod-resources", type: Directory}
        - name: pods
          hostPath: {path: "/run/gpuslice-pods", type: DirectoryOrCreate}
        - name: builds
          hostPath: {path: "/var/lib/gpuslice", type: DirectoryOrCreate}

---
# Source: gpuslice/templates/controller.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: gpuslice-controller
  namespace: "gpuslice"
  labels:
    app.kubernetes.io/name: gpuslice
    app.kubernetes.io/version: "0.1.0"
spec:
  replicas: 2
  selector:
    matchLabels:
      app.kubernetes.io/name: gpuslice
      app.kubernetes.io/component: controller
  template:
    metadata:
      labels:
        app.kubernetes.io/name: gpuslice
        app.kubernetes.io/component: controller
      annotations:
        kubectl.kubernetes.io/default-container: controller
        # The scheduler reads its configuration only when it starts.
        checksum/scheduler: "d27aae24e233f3e6"
    spec:
      serviceAccountName: gpuslice-controller
      priorityClassName: "system-cluster-critical"
      nodeSelector:
        kubernetes.io/arch: amd64
        kubernetes.io/os: linux
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          matchLabelKeys: [pod-template-hash]
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: gpuslice
              app.kubernetes.io/component: controller
      containers:
        - name: controller
          image: "gpuslice:0.1.0"
          imagePullPolicy: IfNotPresent
          args:
            - controller
            - --pod-name=$(POD_NAME)
            - "--listen=0.0.0.0:8443"
            - "--own-metrics-port=19479"
            - "--certificate-lifetime=8760h"
            - "--slice-size=256Mi"
            - "--image=gpuslice:0.1.0"
            - "--image-pull-policy=IfNotPresent"
            - "--metrics-port=19477"
            - "--sidecar-resources={\"limits\":{\"cpu\":\"100m\",\"memory\":\"64Mi\"},\"requests\":{\"cpu\":\"100m\",\"memory\":\"64Mi\"}}"
            - "--engine-resources={\"limits\":{\"memory\":\"4Gi\"},\"requests\":{\"cpu\":\"1\",\"memory\":\"4Gi\"}}"
            - "--toleration={\"key\":\"nvidia.com/gpu\",\"operator\":\"Exists\"}"
            - "--max-priority=high"
            - "--policy=pack"
          env:
            - name: POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
          ports:
            - name: https
              containerPort: 8443
            - name: metrics
              containerPort: 19479
          readinessProbe:
            httpGet: {scheme: HTTPS, port: https, path: /healthz}
            periodSeconds: 2
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {port: metrics, path: /metrics}
            timeoutSeconds: 10
          lifecycle:
            # Keeps answering until the Service has stopped sending reviews here.
            preStop:
              sleep: {seconds: 3}
          resources:
            limits:
              memory: 256Mi
            requests:
              cpu: 100m
              memory: 32Mi
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
        - name: scheduler
          image: "registry.k8s.io/kube-scheduler:v1.34.3"
          imagePullPolicy: IfNotPresent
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
            requests:
              cpu: 100m
              memory: 64Mi
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            runAsUser: 65532
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: scheduler, mountPath: /etc/gpuslice, readOnly: true}
      volumes:
        - name: scheduler
          configMap: {name: gpuslice-scheduler}
---
# Source: gpuslice/templates/webhooks.yaml
# The certificate's owner fills in each webhook's caBundle.
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: gpuslice
  labels:
    app.kubernetes.io/name: gpuslice
    app.kubernetes.io/version: "0.1.0"
webhooks:
  - name: inject.gpuslice.io
    # A second pass covers the containers that later webhooks add.
    reinvocationPolicy: IfNeeded
    admissionReviewVersions: [v1]
    sideEffects: None
    failurePolicy: Fail
    timeoutSeconds: 10
    clientConfig:
      service:
        name: gpuslice
        namespace: "gpuslice"
        path: /mutate
    rules:
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [pods]
        operations: [CREATE]
    matchConditions:
      # `kubectl debug --copy-to` keeps the sidecar and drops the annotations.
      - name: annotated-or-copied
        expression: >-
          object.metadata.?annotations.orValue({}).exists(name, name.startsWith('gpuslice.io/')) ||
          object.spec.?initContainers.orValue([]).exists(container, container.name == 'gpuslice')
---
# Source: gpuslice/templates/webhooks.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata:
  name: gpuslice
  labels:
    app.kubernetes.io/name: gpuslice
    app.kubernetes.io/version: "0.1.0"
webhooks:
  - name: verify.gpuslice.io
    admissionReviewVersions: [v1]
    sideEffects: None
    failurePolicy: Fail
    timeoutSeconds: 10
    clientConfig:
      service:
        name: gpuslice
        namespace: "gpuslice"
        path: /validate
    rules:
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [pods]
        operations: [CREATE]
    matchConditions:
      # Slices that were requested by hand would give the card with no budget.
      - name: annotated-or-requesting
        expression: >-
          object.metadata.?annotations.orValue({}).exists(name, name.startsWith('gpuslice.io/')) ||
          [object.spec.?containers.orValue([]), object.spec.?initContainers.orValue([])].exists(list, list.exists(container,
          container.?resources.?limits.orValue({}).exists(name, name.startsWith('gpuslice.io/') &&
          string(container.resources.limits[name]) != '0')))
  # An annotation that is added to a running pod would promise a budget that nothing enforces.
  - name: update.gpuslice.io
    admissionReviewVersions: [v1]
    sideEffects: None
    failurePolicy: Fail
    timeoutSeconds: 10
    clientConfig:
      service:
        name: gpuslice
        namespace: "gpuslice"
        path: /validate
    rules:
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [pods]
        operations: [UPDATE]
    matchConditions:
      - name: annotations-changed
        expression: >-
          [object, oldObject].exists(pod, pod.metadata.?annotations.orValue({}).exists(name,
          name.startsWith('gpuslice.io/') &&
          object.metadata.?annotations[?name] != oldObject.metadata.?annotations[?name]))

---
# Source: gpuslice/templates/scheduler.yaml
# The schedulers fill this in. Making it here lets an uninstall remove it.
apiVersion: coordination.k8s.io/v1
kind: Lease
metadata:
  name: gpuslice
  namespace: "gpuslice"
  labels:
    app.kubernetes.io/name: gpuslice
    app.kubernetes.io/version: "0.1.0"

---
# Source: gpuslice/templates/node-rbac.yaml
# RBAC cannot narrow a right to one Node, to one field of it, or to its pods. This does.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gpuslice-node
  labels:
    app.kubernetes.io/name: gpuslice
    app.kubernetes.io/version: "0.1.0"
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
      expression: request.userInfo.username == 'system:serviceaccount:gpuslice:gpuslice-node'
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
# Source: gpuslice/templates/node-rbac.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: gpuslice-node
  labels:
    app.kubernetes.io/name: gpuslice
    app.kubernetes.io/version: "0.1.0"
spec:
  policyName: gpuslice-node
  validationActions: [Deny]
