# For a cluster with NVIDIA's GPU Operator. Untried there.
#
# The operator's own device plugin must leave the nodes that gpuslice shares:
#   kubectl label node NODE nvidia.com/gpu.deploy.device-plugin=false gpuslice.io/enabled=true --overwrite
#
# On such a node the operator's validator waits for nvidia.com/gpu, and keeps restarting. Once every node has
# moved, set devicePlugin.enabled=false in the operator's values, which drops that check.
#
# Leave the operator's NRI plugin off: it removes the RuntimeClass.
driver:
  # For the operator's cdi.enabled=true, the default from 25.10 on. With CDI off, drop this line, and if the
  # operator installs the driver, set deviceDir: /run/nvidia/driver/dev.
  runtimeKind: runtime.nvidia.com/gpu
node:
  runtimeClassName: nvidia
  # From 26.7 the operator waits for pods with this selector to leave before it changes the driver. With an
  # earlier operator, drop these lines.
  nodeSelector:
    nvidia.com/gpu.deploy.client: "true"
pods:
  runtimeClassName: nvidia
