"""The kit's part for Kubernetes: kubectl, the chart, pods, and the nodes of the test cluster."""
