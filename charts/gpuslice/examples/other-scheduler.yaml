# What to add to another kube-scheduler's configuration, such as JupyterHub's, so that it calls the extender.
# Its pods mount a copy of the Secret gpuslice-extender at /etc/gpuslice-extender. See docs/install.md.
percentageOfNodesToScore: 100
extenders:
  - urlPrefix: https://gpuslice.gpuslice.svc:8444
    enableHTTPS: true
    tlsConfig:
      serverName: gpuslice-extender.gpuslice.svc
      caFile: /etc/gpuslice-extender/tls.crt
      certFile: /etc/gpuslice-extender/tls.crt
      keyFile: /etc/gpuslice-extender/tls.key
    filterVerb: filter
    prioritizeVerb: prioritize
    preemptVerb: preempt
    bindVerb: bind
    weight: 2
    nodeCacheCapable: true
    httpTimeout: 30s
    managedResources: [{name: gpuslice.io/slices}]
