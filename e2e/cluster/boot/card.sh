# Gives the node one simulated card, in the folders that values.yaml names. Sourced by init.

make_card() {
    local name
    mkdir -p /run/driver/{lib,dev}
    cp -P dist/simulator/lib*.so* /run/driver/lib
    dist/simulator/simctl create $STATE/simulator.state --cards 8Gi --reserved 300Mi
    # Stand-ins, with the numbers of /dev/null. No card has the second number, so no container may get it.
    for name in nvidiactl nvidia-uvm nvidia-uvm-tools nvidia0 nvidia1; do
        mknod -m 666 /run/driver/dev/$name c 1 3
    done
}

# The state file plays the kernel's part, so the runtime shows it to every container, and gpuslice never
# learns of it. It lies beside the handed-over libraries, where they find it even with no environment.
container_defaults() {
    ctr oci spec | jq --arg file $STATE/simulator.state --arg place /usr/lib/simulator.state '
        del(.process.rlimits)
        | .process.env += ["GPU_SIMULATOR_STATE=" + $place]
        | .mounts += [{type: "bind", source: $file, destination: $place, options: ["bind", "rw"]}]'
}
