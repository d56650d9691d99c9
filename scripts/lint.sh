#!/usr/bin/env bash
# Checks the format of all C++ and Python, and lints them and the shell scripts.
# Any warning is an error.
set -euo pipefail
source "$(dirname "$0")/lib/setup.sh"

# Prints the project's own files whose names match one of the patterns.
sources() {
  git ls-files -z --cached --others --exclude-standard -- "$@"
}

# Prints the path of version 22 of a clang tool: other versions format
# differently, and cannot read the precompiled header.
clang_tool() {
  [[ $("$(llvm_tool "$1")" --version 2>/dev/null) == *"version 22."* ]] ||
    apt_install "$1-22" || die "version 22 of $1 is needed; install it, or use --toolchain conda"
  llvm_tool "$1"
}

# Sets `plugin` to the option that keeps clang-tidy out of system headers. It
# finds the same without, in several times the time.
build_plugin() {
  local library=$build_dir/OwnCodeOnly.so header=$llvm_bin/../include/clang/AST/ASTContext.h
  [[ -f $header || $llvm_bin != /usr/lib/llvm-22/bin ]] || apt_install libclang-22-dev || true
  if [[ ! -f $header ]]; then
    say "clang's headers are not installed, so clang-tidy will be slow"
    return
  fi
  [[ $library -nt $plugin_source && $library -nt $header ]] ||
    "$(llvm_tool clang++)" "${plugin_flags[@]}" -shared -fPIC "$plugin_source" -o "$library"
  plugin=("--load=$library")
}

tidy() {
  local command=("$clang_tidy" --quiet "${plugin[@]}") status=0
  sources '*.cpp' ":!$plugin_source" |
    xargs -0 -n 1 -P "$(nproc)" "${command[@]}" -p "$build_dir" || status=1
  # The plugin leaves out what the precompiled header holds, and so the dialects' headers.
  "${command[@]}" include/MoeDialect/Tile/Tile.h -- -xc++ "${plugin_flags[@]}" -Iinclude \
    -isystem "$build_dir/include" || status=1
  ((${#plugin[@]} == 0)) || "${command[@]}" "$plugin_source" -- "${plugin_flags[@]}" || status=1
  return $status
}

set_up "$@"
install_python_packages test
install_python_packages lint
require_command git git
require_command shellcheck shellcheck
clang_format=$(clang_tool clang-format)
clang_tidy=$(clang_tool clang-tidy)
# clang-tidy reads the generated headers and the precompiled one.
build MoeGenerated MoePrecompiled
plugin=()
plugin_source=scripts/lib/OwnCodeOnly.cpp
plugin_flags=(-std=c++17 -isystem "$llvm_bin/../include")
build_plugin

run_step clang-format xargs -0 "$clang_format" --dry-run --Werror < <(sources '*.cpp' '*.h')
run_step "ruff check" ruff check
run_step "ruff format" ruff format --check
run_step mypy xargs -0 mypy < <(sources '*.py' ':!test/')
run_step shellcheck xargs -0 shellcheck --external-sources --source-path=SCRIPTDIR \
  < <(sources '*.sh' .ci/run)
run_step clang-tidy tidy
report_steps
