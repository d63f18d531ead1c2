# The container runtime, the kubelet and kube-proxy. Sourced by init.

start_containerd() {
    local cni
    cni=$(find "$TOOLS/kubernetes" -name host-local -printf %h -quit)
    install -D /dev/stdin $STATE/cni/pods.conflist <<END
{"cniVersion": "1.0.0", "name": "pods", "plugins": [
  {"type": "bridge", "isDefaultGateway": true, "ipam": {"type": "host-local", "subnet": "$PODS"}}]}
END
    container_defaults >$STATE/container.json
    cat >$STATE/containerd.toml <<END
version = 2
# This one would make a folder in the machine's /opt.
disabled_plugins = ["io.containerd.internal.v1.opt"]

[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "localhost/pause:e2e"
cni = { bin_dir = "$cni", conf_dir = "$STATE/cni" }
# A machine that is itself a sandbox may allow none of these.
disable_apparmor = true
disable_hugetlb_controller = true
restrict_oom_score_adj = true

[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
base_runtime_spec = "$STATE/container.json"
END
    daemon containerd --config $STATE/containerd.toml
    await ctr version
}

start_node() {
    cat >$STATE/kubelet.yaml <<END
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
authentication: {x509: {clientCAFile: $STATE/ca.crt}}
tlsCertFile: $STATE/node.crt
tlsPrivateKeyFile: $STATE/node.key
volumePluginDir: $STATE/volume-plugins
# There is no DNS. Naming an address spares every pod a warning.
resolvConf: ""
clusterDNS: [${SERVICES%0/*}10]
# Tests wait for the node's slices to change.
nodeStatusUpdateFrequency: 1s
# Take the machine as it is.
protectKernelDefaults: true
failCgroupV1: false
failSwapOn: false
oomScoreAdj: 0
maxOpenFiles: $(ulimit -Hn)
evictionHard: {memory.available: 100Mi}
END
    daemon kubelet --config=$STATE/kubelet.yaml --kubeconfig=$STATE/node.conf --node-ip=$ADDRESS --v=2
    # Zeroes leave the machine's connection tracking as it is.
    daemon kube-proxy --kubeconfig=$STATE/admin.conf --cluster-cidr=$PODS --oom-score-adj=0 \
        --conntrack-max-per-core=0 --conntrack-tcp-timeout-established=0 --conntrack-tcp-timeout-close-wait=0
}
