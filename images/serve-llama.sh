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

# A container's CPU limit is a quota, which `nproc` does not show. The files are cgroup v2's and v1's.
# shellcheck disable=SC2046
allowed_cores() {
    set -- $(cd /sys/fs/cgroup && cat cpu.max cpu/cpu.cfs_quota_us cpu/cpu.cfs_period_us)
    if [ "${1:-0}" -gt 0 ]; then echo $(($1 > $2 ? $1 / $2 : 1)); else nproc; fi
}

# Its threads spin while they wait, so with one on every core any other work slows it many times.
allowed=$(allowed_cores 2>/dev/null)
half=$((($(nproc) + 1) / 2))
if [ -n "${LEAVE_HALF_THE_CORES:-}" ] || [ "$allowed" -lt "$(nproc)" ]; then
    export LLAMA_ARG_THREADS="${LLAMA_ARG_THREADS:-$((allowed < half ? allowed : half))}"
fi
[ -z "${ENGINE_API_KEY:-}" ] || export LLAMA_API_KEY="$ENGINE_API_KEY"
exec "$server" "$source" "$model" --metrics "$@"
