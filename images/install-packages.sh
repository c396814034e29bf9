#!/bin/sh
# Installs a profile's `system_packages`, and its `packages` into the base's own Python.
set -euf

cd "$(dirname "$0")"
export DEBIAN_FRONTEND=noninteractive PIP_BREAK_SYSTEM_PACKAGES=1 PIP_ROOT_USER_ACTION=ignore

wanted=$(cat system.txt)
if [ -s requirements.txt ] && ! python3 -m pip --version >/dev/null 2>&1; then
    python3 -m ensurepip >/dev/null 2>&1 || wanted="$wanted python3-pip"
fi
if [ -n "$wanted" ]; then
    apt-get update --quiet || true
    # shellcheck disable=SC2086
    apt-get install --quiet --yes --no-install-recommends -- $wanted
    apt-get clean
fi
if [ -s requirements.txt ]; then
    python3 -m pip install --no-cache-dir --progress-bar off --requirement requirements.txt
fi
