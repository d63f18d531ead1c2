apiVersion: v2
name: gpuslice
description: Many pods share one GPU, each within a memory budget that holds
type: application
version: 0.1.0
appVersion: 0.1.0
# Native sidecars are on from 1.29, and webhooks' matchConditions are stable from 1.30.
kubeVersion: ">=1.30.0-0"
