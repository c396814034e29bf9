#!/bin/sh
# Adds Redis and workergate's own Python environment to an engine's image, as engine.Dockerfile's
# first step. The engine's Python packages are left as they are.
set -eu

PREFIX=/opt/workergate
export DEBIAN_FRONTEND=noninteractive
# The base's settings for pip would hold our packages to the engine's versions.
unset PIP_CONSTRAINT PIP_PREFIX PIP_TARGET PIP_USER PYTHONHOME PYTHONPATH

fail() {
    echo "workergate: $1" >&2
    exit 1
}

apt_install() {
    apt-get install --quiet --yes --no-install-recommends --no-upgrade "$@"
}

find_python() {
    for python in /usr/bin/python3 python3; do
        "$python" -c 'import sys; sys.exit(sys.version_info < (3, 10))' 2>/dev/null && return
    done
    return 1
}

command -v apt-get >/dev/null || fail "the base has no apt-get; use one built on Debian or Ubuntu"
# A vendor's repository with an expired key fails the update, but is not needed here.
apt-get update --quiet || true
apt_install ca-certificates redis-server tini

find_python || { apt_install python3 && find_python; } ||
    fail "the base offers no Python 3.10 or newer; use one built on Ubuntu 22.04, Debian 12 or later"
"$python" -c 'import ensurepip' 2>/dev/null ||
    apt_install "$("$python" -c 'import sys; print("python3.%d-venv" % sys.version_info[1])')"
"$python" -m venv "$PREFIX/venv"
"$PREFIX/venv/bin/pip" install --disable-pip-version-check --no-cache-dir --progress-bar off \
    --requirement "$PREFIX/requirements.lock"

for site_packages in "$PREFIX"/venv/lib/python3.*/site-packages; do
    echo "$PREFIX/packages" >"$site_packages/workergate.pth"
done
cat >/usr/local/bin/workergate <<END
#!/bin/sh
exec $PREFIX/venv/bin/python -m workergate_cli "\$@"
END
cat >/usr/local/bin/workergate-start <<END
#!/bin/sh
exec $PREFIX/venv/bin/python -m workergate_cli.launch.container "\$WORKERGATE_IMAGE"
END
chmod 755 /usr/local/bin/workergate /usr/local/bin/workergate-start

rm -rf /var/lib/apt/lists/*
