#!/usr/bin/env bash
# The programs in this story know nothing of gpuslice.
set -euo pipefail

python3 loan.py

printf '\nTwo processes under one `gpuslice run --memory 4Gi`.\n\n'
gpuslice run --memory 4Gi -- bash -euc '
    coproc python3 hoarder.py
    read -r line <&"${COPROC[0]}"
    echo "$line"
    python3 worker.py
    kill "$COPROC_PID"
'
