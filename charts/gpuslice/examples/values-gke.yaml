# For GKE Standard. Untried there.
#
# GKE's own device plugin is privileged, so its nodes have no NVIDIA runtime, and ours needs one to open the
# cards. Install the GPU Operator as NVIDIA's guide for GKE says. Create the node pool with
# gpu-driver-version=disabled, and with these labels:
#   gke-no-default-nvidia-gpu-device-plugin=true,nvidia.com/gpu.deploy.device-plugin=false,gpuslice.io/enabled=true
#
# In a private cluster, a firewall rule must let the control plane reach controller.port.
driver:
  # That guide puts NVIDIA's runtime in CDI mode. The runtime looks for device nodes in the driver's folder, where
  # GKE has none, so the kubelet adds them from deviceDir.
  runtimeKind: runtime.nvidia.com/gpu
node:
  runtimeClassName: nvidia
  # GKE admits the two system priority classes only where a ResourceQuota names them. With one, drop both lines.
  priorityClassName: ""
controller:
  priorityClassName: ""
pods:
  runtimeClassName: nvidia
