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

scheme=http
if [[ ${USE_SSL:-} =~ ^[[:space:]]*([Tt]|[Yy]|[Oo][Nn]|1) ]]; then
    scheme=https
fi
if [[ -z ${REPORT_ADDR:-}${CONTAINER_ID:-} ]]; then
    export WORKER_INNER_URL=${WORKER_INNER_URL:-$scheme://proxy:${WORKER_PORT:-3000}}
fi
exec workergate "$@"
