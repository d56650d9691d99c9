#!/usr/bin/env bash
# scripts/try_gpu.sh [options]
#
# Tests the kernels on this machine's GPU, and then times the benchmark's grid
# beside vLLM's Triton kernel. It installs and builds what is missing, prints the
# tables, and leaves them in build/bench.json.
set -euo pipefail
source "$(dirname "$0")/lib/setup.sh"

set_up "$@"
install_python_packages test
put_ptxas_on_path
build moe-run
program=$build_dir/bin/moe-run
# Several ranks on one GPU say nothing about its kernels.
pytest test/Execution -m "gpu and not ranks" --require-gpu --moe-run="$program" \
  --quiet --numprocesses=logical --maxprocesses=4 --exitfirst

install_python_packages bench
python -m bench fetch
python -m bench --contenders ours,ours-plain,vllm --moe-run "$program" \
  --json "$build_dir/bench.json"
