#!/usr/bin/env bash
# Two programs that know nothing of gpuslice. `run` starts this under one budget.
set -euo pipefail

coproc python3 hoarder.py
read -r line <&"${COPROC[0]}"
echo "$line"
gpuslice status
python3 worker.py
