# For EKS nodes with the Amazon Linux 2023 NVIDIA image. Untried there.
#
# That image has the driver, and NVIDIA's runtime as the default, so no RuntimeClass is needed. Give the node
# group the label gpuslice.io/enabled=true, and keep NVIDIA's device plugin off it.
#
# Bottlerocket's NVIDIA images and Auto Mode bring that plugin with them, and gpuslice offers no card that it offers.
# Bottlerocket's runtime needs no change of its settings.
#
# The nodes' security group must let the control plane reach controller.port.
driver:
  handover: nvidia-runtime
