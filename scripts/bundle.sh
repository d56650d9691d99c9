#!/usr/bin/env bash
# Writes dist/moe-gpu-tests.tar.xz: moe-run, the library, the Python package and
# their tests, for a GPU host with no LLVM or network. Unpack it there and start
# moe-gpu-tests/run.sh, or run-embedding.sh beside it.
set -euo pipefail
source "$(dirname "$0")/lib/setup.sh"

set_up "$@"
require_command xz xz-utils
build moe-run moe_runtime

staging=$(mktemp -d)
trap 'rm -rf "$staging"' EXIT
bundle=$staging/moe-gpu-tests
mkdir -p "$bundle"/build/{bin,lib,python} dist

# The layout is the checkout's, so the tests find everything as usual.
for file in bin/moe-run lib/libmoe_runtime.so.1; do
  "$(llvm_tool llvm-strip || echo strip)" -o "$bundle/build/$file" "$build_dir/$file"
done
cp -r python/moe_mlir "$bundle/build/python"
ln -s ../../bin ../../lib "$bundle/build/python/moe_mlir"
cp -r --parents README.md bench docs examples include/moe_runtime.h \
  lib/Runtime/Model/Families.json pyproject.toml \
  test/Embedding test/Execution test/Fixtures test/Serving "$bundle"
cp scripts/lib/run-bundle.sh "$bundle/run.sh"
cp scripts/lib/run-embedding.sh "$bundle"

# A test that reads a file which the bundle lacks would fail only on the GPU's host.
install_python_packages test
pytest "$bundle/test/Execution" --collect-only --quiet -p no:cacheprovider >"$staging/log" ||
  { tail -n 30 "$staging/log" && exit 1; }

tar -C "$staging" --exclude=__pycache__ -c moe-gpu-tests | xz -T0 -2 >"$staging/archive"
mv "$staging/archive" dist/moe-gpu-tests.tar.xz
say "wrote $(du -h dist/moe-gpu-tests.tar.xz | cut -f1) to dist/moe-gpu-tests.tar.xz"
