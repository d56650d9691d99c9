#!/usr/bin/env bash
# scripts/test.sh [--quick] [options]
#
# Installs what is missing, builds, and runs all tests. Without a GPU, the tests
# that need one are reported as skipped. --quick runs the lit and unit tests,
# and the cross-section of the others that is marked `quick`.
set -euo pipefail
source "$(dirname "$0")/lib/setup.sh"

options=() selection=()
for word in "$@"; do
  if [[ $word == --quick ]]; then
    export PYTEST_ADDOPTS="-m quick ${PYTEST_ADDOPTS:-}"
    selection=(--label-regex quick)
  else
    options+=("$word")
  fi
done

set_up "${options[@]}"
install_python_packages test
put_ptxas_on_path
# Without it, the tests that count instructions are skipped.
has valgrind || apt_install valgrind || true

# These mostly wait for the network, so the build runs meanwhile.
install_large_packages() {
  install_python_packages torch
  if ((${#selection[@]} == 0)); then
    install_engine vllm-0.26
    install_engine vllm-0.36
    install_engine sglang-1.0
  fi
}
install_large_packages &
status=0
build all || status=$?
wait $!
((status == 0)) || exit $status
run_suites "${selection[@]}"
