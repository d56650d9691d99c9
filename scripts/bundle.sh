#!/usr/bin/env bash
# Writes dist/moe-gpu-tests.tar.xz: moe-run and the execution tests, for a GPU
# host with no LLVM or network. Unpack it there and start moe-gpu-tests/run.sh.
set -euo pipefail
source "$(dirname "$0")/lib/setup.sh"

set_up "$@"
require_command xz xz-utils
build moe-run

staging=$(mktemp -d)
trap 'rm -rf "$staging"' EXIT
bundle=$staging/moe-gpu-tests
mkdir -p "$bundle/build/bin" dist

# The layout is the checkout's, so the tests find everything as usual.
"$(llvm_tool llvm-strip || echo strip)" -o "$bundle/build/bin/moe-run" "$build_dir/bin/moe-run"
cp -r --parents examples pyproject.toml test/Execution test/Fixtures "$bundle"
cp scripts/lib/run-bundle.sh "$bundle/run.sh"

tar -C "$staging" --exclude=__pycache__ -c moe-gpu-tests | xz -T0 -2 >"$staging/archive"
mv "$staging/archive" dist/moe-gpu-tests.tar.xz
say "wrote $(du -h dist/moe-gpu-tests.tar.xz | cut -f1) to dist/moe-gpu-tests.tar.xz"
