#!/usr/bin/env bash
# Installs what is missing, builds the tools, then checks and times a small
# layer: on a GPU if there is one, else on the CPU.
set -euo pipefail
source "$(dirname "$0")/lib/setup.sh"

set_up "$@"
build moe-opt moe-run

say "moe-run examples/layer.mlir --tokens 1,16,256 --check --bench"
"$build_dir/bin/moe-run" examples/layer.mlir --tokens 1,16,256 --check --bench
