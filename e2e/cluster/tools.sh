# Installs the programs that `run` and `lint` need, under .tools/. Sourced, from the repository's root.

TOOLS=$PWD/.tools
KUBERNETES=1.34.3
PATH=$TOOLS/helm/bin:$TOOLS/kubectl/bin:$TOOLS/kubernetes/bin:$TOOLS/debs/usr/bin:$TOOLS/debs/bin:$PATH:/usr/sbin:/sbin

fail() {
    echo "e2e/cluster: $*" >&2
    exit 1
}

# once NAME COMMAND...: runs COMMAND to fill .tools/NAME, unless the same command already has.
once() {
    local folder=$TOOLS/$1
    shift
    [[ -f $folder/installed && $(<"$folder/installed") == "$*" ]] && return
    echo "e2e/cluster: installing ${folder#"$PWD"/}" >&2
    rm -rf "$folder"
    mkdir -p "$TOOLS"
    "$1" "$folder" "${@:2}"
    echo "$*" >"$folder/installed"
}

from_conda() {
    command -v micromamba >/dev/null || fail "micromamba is missing: it installs Helm, Kubernetes and PyTorch from conda-forge"
    micromamba create --quiet --yes --override-channels --channel conda-forge --prefix "$@"
}

refresh_apt() {
    command -v apt-get >/dev/null || fail "apt-get is missing: the test cluster needs Debian or Ubuntu"
    [[ ${apt_is_fresh-} ]] || apt-get update -qq
    apt_is_fresh=yes
}

# Unpacked and not installed: these would start a service, or displace Docker's own containerd.
unpack_debs() {
    refresh_apt
    mkdir "$1"
    (cd "$1" && apt-get download -qq -o APT::Sandbox::User=root "${@:2}")
    for deb in "$1"/*.deb; do
        dpkg-deb --extract "$deb" "$1"
        rm "$deb"
    done
}

need_helm() {
    once helm from_conda kubernetes-helm=4.2.0
}

need_clients() {
    need_helm
    once kubectl from_conda kubernetes-client=$KUBERNETES
}

# This build has neither CUDA nor MKL, so it is a download of 200 MB.
need_torch() {
    once torch from_conda python=3.12 'pytorch=2.13.0=cpu_generic*'
}

need_cluster() {
    local missing=() pair
    once kubernetes from_conda kubernetes-{server,node}=$KUBERNETES etcd=3.4 runc=1.4 cni-plugins=1.3 jq
    once debs unpack_debs containerd busybox-static
    for pair in buildah:buildah iptables:iptables ip:iproute2 openssl:openssl; do
        command -v "${pair%:*}" >/dev/null || missing+=("${pair#*:}")
    done
    ((${#missing[@]})) || return 0
    echo "e2e/cluster: installing ${missing[*]}" >&2
    refresh_apt
    DEBIAN_FRONTEND=noninteractive apt-get install -qq --yes --no-install-recommends "${missing[@]}" >/dev/null
}
