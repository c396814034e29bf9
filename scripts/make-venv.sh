#!/bin/sh
# make-venv.sh PYTHON: makes .venv, with the locked versions and this checkout installed.
set -eu

python=$1

fail() {
    echo "$1" >&2
    exit 1
}

# Installs a Debian package where that needs no permission, and otherwise names the command.
need() {
    [ "$(id -u)" = 0 ] && command -v apt-get >/dev/null ||
        fail "$1 is missing; install it, for example: sudo apt-get install $1"
    echo "Installing $1" >&2
    apt-get update -qq || true
    DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "$1" >/dev/null
}

if ! .venv/bin/python -m pip --version >/dev/null 2>&1; then
    command -v "$python" >/dev/null || need python3
    "$python" -c 'import sys; sys.exit(sys.version_info < (3, 10))' ||
        fail "$python is older than 3.10; name a newer one, for example: make PYTHON=python3.12 ..."
    "$python" -c 'import ensurepip' 2>/dev/null || need python3-venv
    "$python" -m venv --clear .venv
fi

echo "Installing the Python packages into .venv" >&2
pip_install=".venv/bin/python -m pip install --quiet --disable-pip-version-check"
$pip_install --constraint requirements-dev.lock uv
# uv is much faster, but only pip knows a mirror that is named in pip's configuration.
set -- --requirement requirements-dev.lock --editable .
.venv/bin/uv pip install --quiet --system-certs --python .venv "$@" || $pip_install "$@"
