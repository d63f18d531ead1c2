# For OpenShift, or other nodes that enforce SELinux. Untried there. Add values-gpu-operator.yaml if you run that.
#
# On OpenShift the chart also lets the plugin's account use the SecurityContextConstraints "privileged".
node:
  seLinuxType: spc_t
