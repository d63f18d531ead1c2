# Keeps the cluster off the machine's files, kernel settings and network. Sourced by init.

isolate() {
    isolate_files
    isolate_kernel_settings
    isolate_network
    # The kubelet and the runtime must see each other's mounts. unshare has already cut these off from the host's.
    mount --make-rshared /
}

isolate_files() {
    local cgroup_version=1 folder
    ! has_cgroup_v2 || cgroup_version=2
    for folder in /run /var/lib /var/log; do
        mount -t tmpfs -o mode=755 tmpfs $folder
    done
    mkdir "$LOGS/pods" /var/log/pods
    mount --bind "$LOGS/pods" /var/log/pods
    mount -t sysfs -o ro sysfs /sys
    mount_cgroups $cgroup_version
    mount --bind /dev/null /dev/kmsg
    mkdir $STATE
}

# These are the machine's, not a namespace's. The kubelet insists on some values, so it is shown copies.
isolate_kernel_settings() {
    local group setting
    for group in fs kernel vm; do
        mount --bind -o ro /proc/sys/$group /proc/sys/$group
    done
    for setting in kernel/panic=10 kernel/panic_on_oops=1 vm/overcommit_memory=1 vm/panic_on_oom=0 \
        kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
        install -D <(echo "${setting#*=}") "$STATE/sysctl/${setting%=*}"
        mount --bind "$STATE/sysctl/${setting%=*}" "/proc/sys/${setting%=*}"
    done
}

# No interface leads out of the namespace, and there is no default route.
isolate_network() {
    hostname $NODE
    ip link set lo up
    ip link add lan up type bridge
    ip address add $ADDRESS/24 dev lan
    ip route add $SERVICES dev lan
    echo 1 >/proc/sys/net/ipv4/ip_forward
    unset {http,https,all}_proxy {HTTP,HTTPS,ALL}_PROXY
}
