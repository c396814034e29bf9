#!/bin/bash
# Runs `workergate ARGUMENT...`, after the things that compose.yaml cannot work out.
set -eu

# Compose ignores a name that is not in capitals, so half of the bundle would miss the setting.
for name in $(compgen -e); do
    if [[ $name != "${name^^}" ]] && grep -qix "$name" /opt/workergate/source/compose/settings.env; then
        echo "Error: .env sets $name; Compose needs the name in capitals: ${name^^}" >&2
        exit 1
    fi
done

if [[ ${WORKER_FILE:-}${WORKER_REPO:-} =~ [^[:space:]] ]]; then
    echo 'Error: Compose cannot host a worker.py; run `workergate up` or `make up` instead' >&2
    exit 1
fi

shopt -s nocasematch
loopback='^[[:space:]]*(127\.[0-9.]+|localhost\.?|\[?::1\]?)[[:space:]]*$'
if [[ -z ${REPORT_ADDR:-}${CONTAINER_ID:-} ]]; then
    export WORKER_INNER_URL=${WORKER_INNER_URL:-http://proxy:${WORKER_PORT:-3000}}
elif [[ -z ${PUBLISHED_HOST-set} && ${PUBLIC_IPADDR:-} =~ $loopback ]]; then
    # Compose can tell only that the variable is set, and has published the port on every address.
    echo "Error: PUBLIC_IPADDR is $PUBLIC_IPADDR; unset it, or set WORKER_HOST to it too" >&2
    exit 1
fi
exec workergate "$@"
