#!/bin/sh
# serve-ollama.sh MODEL [ARGUMENT...]: runs `ollama serve`, and pulls MODEL unless it is there.
# Ollama's health route answers before it has a model, so the profile waits for the last line here.
set -u

START_SECONDS=300

give_up() {
    printf '%s\n' "$1"
    kill "$server" 2>/dev/null
    wait
    exit 1
}

# In the background, because a shell holds signals back while it waits for a foreground command.
interruptible() {
    "$@" &
    wait "$!"
}

if [ -z "${1:-}" ]; then
    echo "serve-ollama.sh: no model given; set MODEL_NAME, for example to qwen3:0.6b" >&2
    exit 2
fi
model=$1
shift

ollama serve "$@" &
server=$!
trap 'kill "$!" "$server" 2>/dev/null; wait; exit 0' TERM INT

deadline=$(($(date +%s) + START_SECONDS))
until ollama list >/dev/null 2>&1; do
    kill -0 "$server" 2>/dev/null || give_up "Ollama server process exited unexpectedly"
    [ "$(date +%s)" -lt "$deadline" ] || give_up "Timeout waiting for Ollama server to start"
    sleep 0.25
done

if ! ollama show -- "$model" >/dev/null 2>&1; then
    printf 'Pulling model: %s\n' "$model"
    interruptible ollama pull -- "$model" || give_up "Failed to pull model: $model"
fi
printf 'Model pull complete: %s\n' "$model"
wait "$server"
