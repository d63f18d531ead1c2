# What the control plane's process 1 and each node's have in common. Sourced, from the repository's root.

source e2e/cluster/tools.sh
(($$ == 1)) || fail "$0 rearranges mounts and the network, so only e2e/cluster/inside may start it"

STATE=/run/cluster
LOGS=$PWD/target/cluster-logs
# Node N is nodeN. Its address is $LAN.N, and its pods' are in $PODS.N.0/24.
NODES=(1 2)
LAN=10.250.0
PODS=10.252
SERVICES=10.251.0
API_SERVER=$LAN.100

# supervise NAME COMMAND...: keeps it running, as a service manager would, so that tests may kill it.
# It stays down while NAME.stopped exists in the machine's folder. See e2e/kit/cluster/machines.py.
supervise() {
    while :; do
        while [[ -e $MACHINE/$1.stopped ]]; do sleep 0.05; done
        "${@:2}" &
        echo $! >"$MACHINE/$1.pid"
        wait $! || sleep 0.2
    done </dev/null &>>"$LOGS/$1.log" &
}

# daemon PROGRAM ARGUMENTS...
daemon() {
    supervise "$1" exec env -i PATH="$PATH" HOME="$MACHINE" "$@"
}

await() {
    local deadline=$((SECONDS + 120))
    until "$@" &>"$LOGS/await.log"; do
        ((SECONDS < deadline)) || fail "gave up on \`$*\`; see $LOGS"
        sleep 0.3
    done
}

for part in cgroups isolation; do
    source "e2e/cluster/boot/$part.sh"
done
