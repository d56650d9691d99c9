#!/usr/bin/env bash
# Runs the GPU tests of an unpacked bundle; a missing GPU is a failure.
#
# Needs python3 with pytest, pytest-xdist, numpy, safetensors and ml_dtypes, and
# a glibc and libstdc++ as new as the build machine's. Arguments go to pytest:
# `-m grid` runs the full-size shapes instead.
set -euo pipefail

exec python3 -m pytest "$(dirname "$0")/test/Execution" -m gpu --require-gpu \
  --quiet --numprocesses=logical --maxprocesses=8 "$@"
