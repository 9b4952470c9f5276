#!/usr/bin/env bash
# Rewrites the pinned lists from pyproject.toml, keeping present pins where they still fit.
# Arguments go to uv: --upgrade, or --upgrade-package=NAME.
set -euo pipefail
cd "$(dirname "$0")/.."

compile() {
  local list=$1
  shift
  uv pip compile pyproject.toml --quiet --universal --python-version=3.10 --no-annotate \
    --custom-compile-command='make lock' --output-file="$list" "$@"
  # Drop the markers that hold wherever TFF runs, which uv repeats on every line.
  sed -i -E "s/ and (sys_platform|platform_machine|implementation_name|platform_python_implementation) == '\w+'//g
             s/ ; python_full_version < '3.12'$//" "$list"
}

compile requirements/dev.txt --all-extras --group=dev "$@"
compile requirements/runtime.txt --constraints=requirements/dev.txt
