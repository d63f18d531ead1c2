# Installs the programs that `run` and `lint` need, under .tools/. Sourced, from the repository's root.

TOOLS=$(realpath -m .tools)
KUBERNETES=1.34.3
for folder in {helm,kubectl,kubernetes,busybox}/bin {busybox,containerd,promtool}/usr/bin; do
    PATH=$TOOLS/$folder:$PATH
done
PATH=$PATH:/usr/sbin:/sbin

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

# unpack_debs FOLDER [APT OPTIONS] PACKAGES...
# Unpacked and not installed: these would start a service, or displace Docker's own containerd.
unpack_debs() {
    local deb
    refresh_apt
    mkdir -p "$1"
    (cd "$1" && apt-get download -qq -o APT::Sandbox::User=root "${@:2}")
    for deb in "$1"/*.deb; do
        dpkg-deb --extract "$deb" "$1"
        rm "$deb"
    done
}

# containerd honours CDI from 1.7 on. Debian 12 has 1.6, so there it comes from Debian 13, by the same mirror.
unpack_containerd() {
    local version mirror options=()
    refresh_apt
    version=$(apt-cache show --no-all-versions containerd | sed -n 's/^Version: //p')
    if dpkg --compare-versions "$version" lt 1.7; then
        mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | sed -n 1p)
        [[ $mirror ]] || fail "containerd $version ignores CDI: the test cluster needs 1.7 or later"
        mkdir -p "$1/apt/partial"
        echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror trixie main" >"$1/sources.list"
        options=(-o "Dir::Etc::SourceList=$1/sources.list" -o Dir::Etc::SourceParts=- -o "Dir::State::Lists=$1/apt")
        options+=(-o "Dir::Cache=$1/apt" -o Acquire::Languages=none)
        apt-get update -qq -o APT::Sandbox::User=root "${options[@]}"
    fi
    unpack_debs "$1" "${options[@]}" containerd
    rm -rf "$1/apt"
}

need_helm() {
    once helm from_conda kubernetes-helm=4.2.0
    once helm3 from_conda kubernetes-helm=3.19.0
}

need_clients() {
    need_helm
    once kubectl from_conda kubernetes-client=$KUBERNETES
}

# Debian's build cannot discover targets in Kubernetes, and conda-forge's has no promtool.
need_prometheus() {
    once prometheus-server from_conda prometheus=2.34
    once promtool unpack_debs '?exact-name(prometheus)|?exact-name(promtool)'
}

# This build has neither CUDA nor MKL, so it is a download of 200 MB.
need_torch() {
    once torch from_conda python=3.12 'pytorch=2.13.0=cpu_generic*' numpy
    once transformers from_pypi transformers==5.17.0
    once model from_hub sentence-transformers/all-MiniLM-L6-v2
}

# JupyterHub's spawner, for the Python that PyTorch brings.
need_kubespawner() {
    once kubespawner from_pypi jupyterhub-kubespawner==7.1.0 jupyterhub==6.1.1
}

from_pypi() {
    "$TOOLS/torch/bin/python3" -m pip install --quiet --root-user-action=ignore --target "$@"
}

from_hub() {
    PYTHONPATH=$TOOLS/transformers "$TOOLS/torch/bin/python3" -c '
import sys, huggingface_hub
huggingface_hub.snapshot_download(sys.argv[2], local_dir=sys.argv[1], allow_patterns=["*.json", "*.txt", "*.safetensors"])
' "$@"
}

need_cluster() {
    local missing=() pair
    once kubernetes from_conda kubernetes-{server,node}=$KUBERNETES etcd=3.4 runc=1.4 cni-plugins=1.3 jq
    once busybox unpack_debs busybox-static
    once containerd unpack_containerd
    for pair in buildah:buildah iptables:iptables ip:iproute2 openssl:openssl; do
        command -v "${pair%:*}" >/dev/null || missing+=("${pair#*:}")
    done
    ((${#missing[@]})) || return 0
    echo "e2e/cluster: installing ${missing[*]}" >&2
    refresh_apt
    DEBIAN_FRONTEND=noninteractive apt-get install -qq --yes --no-install-recommends "${missing[@]}" >/dev/null
}
