# The one image, from which the node plugin, the controller and every sidecar run.
image:
  # Where you pushed it.
  repository: gpuslice
  # Empty means the chart's appVersion.
  tag: ""
  # Always, IfNotPresent or Never.
  pullPolicy: IfNotPresent
  # Names of Secrets to pull it with. They must also exist in each annotated pod's namespace.
  pullSecrets: []

# Budgets are rounded up to a multiple of this. Helm refuses to change it while any pod holds slices.
sliceSize: 256Mi

# How a container gets its card.
driver:
  # nvidia-runtime: NVIDIA's container runtime is told the card in NVIDIA_VISIBLE_DEVICES.
  # cdi: the container runtime is given the card as a CDI device of the kind cdiKind.
  # device-nodes: the kubelet mounts the card's device nodes and the libraries in libraryDir.
  handover: nvidia-runtime
  # For nvidia-runtime, the CDI kind to name each card under. Empty means its UUID alone.
  # A runtime in CDI mode, such as the GPU Operator's from 25.10 on, needs runtime.nvidia.com/gpu.
  runtimeKind: ""
  # For cdi, the kind in the nodes' CDI specifications, which must name each card by its UUID.
  cdiKind: nvidia.com/gpu
  # For device-nodes, the host's folder with libcuda.so.1 and libnvidia-ml.so.1.
  libraryDir: ""
  # For device-nodes, the host's nvidia-smi, such as /usr/bin/nvidia-smi. Empty means that pods get none.
  smi: ""
  # For device-nodes and nvidia-runtime, the host's folder with nvidiactl, nvidia-uvm and nvidia0.
  deviceDir: /dev

# The device plugin, one on each node.
node:
  # Memory to keep back on each card besides what the driver reserves, such as 512Mi. Empty means none.
  holdBack: ""
  # The RuntimeClass of NVIDIA's runtime, where it is not the node's default.
  runtimeClassName: ""
  # Where SELinux is enforced, the type that lets the plugin reach the kubelet and label pods' folders, such as spc_t.
  seLinuxType: ""
  # The labels of the nodes to run on. Helm adds yours to this one; set it to null to drop it.
  nodeSelector:
    gpuslice.io/enabled: "true"
  # Tolerations for the taints of those nodes.
  tolerations:
    - key: nvidia.com/gpu
      operator: Exists
  # Keeps the plugin from being evicted before the pods that need it.
  priorityClassName: system-node-critical
  # The plugin's requests and limits. The kubelet waits for the plugin at each pod's start, so keep its CPU request as high as a sidecar's.
  resources:
    requests: {cpu: 100m, memory: 64Mi}
    limits: {memory: 128Mi}
  # The port of the plugin's /metrics.
  metricsPort: 19478
  # A pod that holds more than its limit, as a static binary can, always gets an event and a metric. The limit is
  # its budget, unless it has a memory-limit.
  audit:
    # Whether to map the cards' processes to pods. It puts the plugin in the host's pid namespace.
    enabled: true
    # Whether such a pod is also evicted, through the Eviction API.
    evict: false
    # How long it must stay over its limit first.
    grace: 60s
  # How long a borrower may take to give memory back to a waiting owner, plus a second for each GiB. Then it is deleted.
  returnWithin: 20s
  # Which cards count as healthy.
  health:
    # How long a card must go without a hardware Xid error before it is offered again.
    recoverAfter: 5m
  # Annotations for the plugin's pods, such as one that asks the container runtime for a CDI device.
  podAnnotations: {}
  # Folders on each host.
  paths:
    # The kubelet's device plugin sockets.
    devicePlugins: /var/lib/kubelet/device-plugins
    # The kubelet's PodResources socket.
    podResources: /var/lib/kubelet/pod-resources
    # Each pod's grant and ledger. It should be on tmpfs.
    pods: /run/gpuslice-pods
    # Each build of the shim. It must allow execution, and should outlast a reboot.
    builds: /var/lib/gpuslice

# The admission webhooks and the scheduler extender.
controller:
  # How many pods run it. All serve the webhooks, and one at a time schedules. While none is ready, annotated pods are refused.
  replicas: 2
  # The port that the API server must be able to reach on the controller's pods.
  port: 8443
  # The port of the controller's /metrics.
  metricsPort: 19479
  # The labels of the nodes to run on. It needs no card.
  nodeSelector: {}
  # Tolerations for the taints of those nodes.
  tolerations: []
  # Keeps the controller from being preempted by the pods that need it.
  priorityClassName: system-cluster-critical
  # The webhooks' certificate. Either way it is renewed without a restart.
  certificate:
    # Who issues it and makes the API server trust it: controller or cert-manager.
    owner: controller
    # How long it is valid. It is renewed when a third of that time is left.
    lifetime: 8760h
  # The controller's requests and limits.
  resources:
    requests: {cpu: 100m, memory: 32Mi}
    limits: {memory: 256Mi}

# The stock kube-scheduler, which runs in each of the controller's pods and places the pods that have cards.
scheduler:
  # pack: the fullest card with room, which keeps the largest rooms for the largest pods.
  # spread: the emptiest, which leaves each pod the most compute.
  policy: pack
  # How many times a card's size the limits of its pods may add up to, such as 4. A pod with no
  # gpuslice.io/memory-limit counts with its budget. 0 means no bound.
  maxLimitRatio: 0
  # Its image, which must have kube-scheduler on its PATH.
  image:
    # Kubernetes' own, or your mirror of it.
    repository: registry.k8s.io/kube-scheduler
    # Empty means the cluster's version, as of the last install or upgrade.
    tag: ""
    # Always, IfNotPresent or Never.
    pullPolicy: IfNotPresent
  # Its requests and limits. It holds every pod of the cluster in memory, so it has no limit.
  resources:
    requests: {cpu: 100m, memory: 64Mi}
  # A pod with cards that names another scheduler than default-scheduler is refused, unless it is listed here.
  others:
    # Schedulers that you have set up to call the extender, as docs/install.md shows.
    callingExtender: []
    # The port on which they call it. It is closed while that list is empty.
    port: 8444
    # Schedulers that only ever choose nodes with one card.
    singleCard: []

# What is added to each pod that has cards.
pods:
  # Tolerations for the taints of the nodes with cards.
  tolerations:
    - key: nvidia.com/gpu
      operator: Exists
  # The RuntimeClass of NVIDIA's runtime, where it is not the node's default. A pod's own is kept.
  runtimeClassName: ""
  # Whether new pods lend the memory that they are not using, unless they set gpuslice.io/lend. A pod with a
  # gpuslice.io/memory-limit lends by default either way.
  lend: false
  # The highest gpuslice.io/priority that a pod may have: high, normal or low. A namespace's annotation
  # gpuslice.io/max-priority overrides it.
  maxPriority: high

# Runs pods that were written for NVIDIA's plugin, HAMi, KAI, Run:ai or Aliyun's plugin. See docs/migrating.md.
translate:
  # Whether to do so, in the namespaces that have the label gpuslice.io/translate=true.
  enabled: false
  # The budget that a bare nvidia.com/gpu or a time-slicing replica stands for, such as 8Gi. Empty means a whole card.
  gpuSize: ""
  # What counts as a whole card when those that a pod may get differ in size, or none is up. Empty refuses the pod.
  cardSize: ""
  # The unit of aliyun.com/gpu-mem: GiB or MiB, as that plugin's --memory-unit was.
  aliyunUnit: GiB

# The container that is added to each annotated pod.
sidecar:
  # The port of its /metrics, which the pod's own containers cannot then use.
  metricsPort: 19477
  # Its requests and limits. They are equal so that a Guaranteed pod stays Guaranteed.
  resources:
    requests: {cpu: 100m, memory: 64Mi}
    limits: {cpu: 100m, memory: 64Mi}

# The shared inference engine, in pods that turn it on.
engine:
  # The sidecar's requests and limits in such a pod. gpuslice.io/engine-memory and engine-cpu override them.
  resources:
    requests: {cpu: "1", memory: 4Gi}
    limits: {memory: 4Gi}

# Prometheus and Grafana.
monitoring:
  # For a Prometheus that finds its targets by prometheus.io/scrape annotations.
  scrapeAnnotations:
    # Whether to put them on the plugin, the controller, and annotated pods that have none of their own.
    enabled: false
  # For the Prometheus operator.
  podMonitor:
    # Whether to make PodMonitors for the plugin, the controller and the sidecars.
    enabled: false
    # The labels by which your Prometheus selects PodMonitors.
    labels: {}
    # How often to scrape. Empty means as often as your Prometheus does by default.
    interval: ""
  # Alerts, for the Prometheus operator.
  rules:
    # Whether to make a PrometheusRule.
    enabled: false
    # The labels by which your Prometheus selects rules.
    labels: {}
  # Dashboards for the fleet, one pod and the engine.
  dashboards:
    # Whether to put them in a ConfigMap.
    enabled: false
    # The labels by which Grafana's sidecar finds that.
    labels:
      grafana_dashboard: "1"
