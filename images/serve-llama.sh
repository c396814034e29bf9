#!/bin/sh
# serve-llama.sh SERVER MODEL [ARGUMENT...]: llama.cpp on a GGUF file or a Hugging Face repository.
set -eu

server=$1
model=$2
shift 2
case $model in
    /*) source=--model ;;
    *) source=--hf-repo ;;
esac

# Its threads spin while they wait, so with one on every core any other work slows it many times.
if [ -n "${LEAVE_HALF_THE_CORES:-}" ]; then
    export LLAMA_ARG_THREADS="${LLAMA_ARG_THREADS:-$((($(nproc) + 1) / 2))}"
fi
[ -z "${ENGINE_API_KEY:-}" ] || export LLAMA_API_KEY="$ENGINE_API_KEY"
exec "$server" "$source" "$model" --metrics "$@"
