#!/bin/bash
# A stand-in for the steps by which Vast's stock templates start a worker from PYWORKER_REPO.
set -euo pipefail

clone=/workspace/vast-pyworker
venv=/workspace/worker-env
mkdir -p /workspace
cd /workspace

if [[ ${ROTATE_MODEL_LOG:-} == true && -e $MODEL_LOG ]]; then
    cat "$MODEL_LOG" >>"$MODEL_LOG.old"
    truncate --size 0 "$MODEL_LOG"
fi
echo "the engine writes this while the script runs" >>"$MODEL_LOG"

if [[ ${USE_SYSTEM_PYTHON:-} != true ]]; then
    if [[ ! -d $venv ]]; then
        [[ -d $clone ]] || git clone --quiet "$PYWORKER_REPO" "$clone"
        uv venv --quiet --python 3.10 "$venv"
        uv pip install --quiet --python "$venv" --requirement "$clone/requirements.txt"
        uv pip install --quiet --python "$venv" "vastai==$SDK_VERSION"
    elif [[ -e /.force_update ]]; then
        git -C "$clone" pull --quiet
        uv pip install --quiet --python "$venv" "vastai==$SDK_VERSION"
        rm /.force_update
    fi
    PATH=$venv/bin:$PATH
fi

openssl req -new -newkey rsa:2048 -nodes -keyout /etc/instance.key -subj /CN=stand-in \
    -addext subjectAltName=IP:0.0.0.0 2>/dev/null |
    curl --silent --fail --data-binary @- --output /etc/instance.crt \
        "$REPORT_ADDR/api/v0/sign_cert/?instance_id=$CONTAINER_ID"

cd "$clone"
python3 -m worker 2>&1 | tee -a /workspace/pyworker.log
