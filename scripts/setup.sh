#!/usr/bin/env bash
# Builds .venv from the pinned list, and returns at once when it is up to date.
set -euo pipefail
cd -P "$(dirname "$0")/.."

readonly PINS=requirements/dev.txt
# Holds the checkout's path, then a checksum of the list. While an install is under way
# it holds the word "unfinished".
readonly STAMP=.venv/.installed
readonly GET_UV='curl -LsSf https://astral.sh/uv/install.sh | sh && PATH=~/.local/bin:$PATH make setup'
readonly NAME_YOURS="name a Python of your own with 'make setup PYTHON=/path/to/python3.11'."

fail() {
  echo "$*" >&2
  exit 1
}

wanted_stamp() {
  pwd
  cksum <"$PINS"
}

is_ready() {
  [[ -x .venv/bin/python && -f $STAMP && $(<"$STAMP") == "$(wanted_stamp)" ]]
}

is_supported() {
  "$1" -c 'import sys; sys.exit(sys.version_info[:2] not in [(3, 10), (3, 11)])' &>/dev/null
}

check_platform() {
  local system glibc
  system=$(uname -sm)
  [[ $system == "Linux x86_64" ]] ||
    fail "TensorFlow Federated runs only on Linux x86-64 and this is $system," \
      "so use a Linux x86-64 machine, container or WSL 2."
  glibc=$(getconf GNU_LIBC_VERSION 2>/dev/null || true)
  [[ $glibc =~ ^glibc\ 2\.([0-9]+) ]] && ((BASH_REMATCH[1] >= 31)) ||
    fail "TensorFlow Federated needs glibc 2.31 or later and this system has" \
      "${glibc:-no glibc}, so use a newer system or container, such as Debian 12."
}

# Prints the first supported interpreter that can make an environment, or a version for uv to fetch.
find_python() {
  local candidates=() candidate lacks_venv=
  if [[ -n ${PYTHON:-} ]]; then
    is_supported "$PYTHON" ||
      fail "PYTHON=$PYTHON is not a Python 3.10 or 3.11, so name one that is, or leave PYTHON out."
    candidates=("$PYTHON")
  else
    mapfile -t candidates < <(type -aP python3.11 python3.10 python3)
    [[ -z $uv ]] || candidates+=("$("$uv" python find --system '>=3.10,<3.12' 2>/dev/null || true)")
  fi
  for candidate in "${candidates[@]}"; do
    is_supported "$candidate" || continue
    if [[ -n $uv ]] || "$candidate" -c 'import ensurepip, venv' &>/dev/null; then
      "$candidate" -c 'import sys; print(sys.executable)'
      return
    fi
    lacks_venv=$candidate
  done
  [[ -z $lacks_venv ]] ||
    fail "$lacks_venv cannot make environments, so install its venv package" \
      "(apt install python3-venv) or uv, and run this again."
  [[ -n $uv ]] || fail "This needs Python 3.10 or 3.11 and found neither. This line installs uv," \
    "which fetches 3.11:"$'\n\n'"  $GET_UV"$'\n\n'"Or $NAME_YOURS"
  echo "Found no Python 3.10 or 3.11, so uv will fetch Python 3.11." >&2
  echo 3.11
}

# A sound environment is updated in place, which keeps what the user has added to it.
is_reusable() {
  is_supported .venv/bin/python &&
    [[ ! -f $STAMP || $(head -n 1 "$STAMP") == "$PWD" ]] &&
    { [[ -n $uv ]] || .venv/bin/python -m ensurepip &>/dev/null; }
}

create_environment() {
  local python
  python=$(find_python) || exit
  rm -rf .venv
  if [[ -n $uv ]]; then
    "$uv" venv --quiet --no-project --python "$python" .venv ||
      fail "uv could not make the environment, as shown above. Try again, or $NAME_YOURS"
  else
    "$python" -m venv .venv
  fi
}

# The list is complete, and resolving it would fail on TFF's pin of jaxlib: hence --no-deps.
install() {
  if [[ -n $uv ]]; then
    "$uv" pip install --quiet --python .venv/bin/python --no-deps --compile-bytecode "$@"
  else
    .venv/bin/python -m pip install --quiet --disable-pip-version-check --no-deps --compile "$@"
  fi || fail "The install failed as shown above; fix the cause and run this again."
}

is_ready && exit
check_platform
# A second make in this checkout waits for the first.
if command -v flock >/dev/null; then
  exec 9<.
  flock 9 || true
  is_ready && exit
fi

uv=$(command -v uv || true)
is_reusable || create_environment
echo "Installing into .venv with $(basename "${uv:-pip}"), which takes a few minutes the first time." >&2
echo unfinished >"$STAMP"
install --requirement "$PINS"
install --no-build-isolation --editable .
wanted_stamp >"$STAMP"
