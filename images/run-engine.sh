#!/bin/sh
# run-engine.sh CMD...: runs an engine with its output going to the console and a fresh $MODEL_LOG.
# The bencher knows two lines written here: the start, and an exit that nobody asked for.
# The log may quote prompts, so it is private unless $MODEL_LOG_MODE opens it to another container.
# A line written to the pipe $MODEL_LOG.restart ends the engine, so that it is started again.
set -u

LOG_LIMIT_BYTES=64000000
LOG_CHECK_SECONDS=5
STOP_SECONDS=10

fail() {
    printf 'run-engine.sh: %s\n' "$1" >&2
    exit 2
}

# Emptied in place, because `tee` holds the file open.
keep_log_bounded() {
    trap 'kill "$!" 2>/dev/null; exit' TERM
    while kill -0 "$$"; do
        sleep "$LOG_CHECK_SECONDS" &
        wait "$!"
        if [ "$(wc -c <"$MODEL_LOG")" -gt "$LOG_LIMIT_BYTES" ]; then
            cp -- "$MODEL_LOG" "$MODEL_LOG.old"
            true >"$MODEL_LOG"
        fi
    done
}

end_engine_when_asked() {
    read -r _ <>"$restart_pipe" || return
    kill -TERM "$engine"
    sleep "$STOP_SECONDS" &
    trap 'kill "$!" 2>/dev/null; exit' TERM
    wait "$!"
    kill -KILL "$engine"
}

# The engine's last words come before ours, but a child that it left behind may never close the pipe.
finish_copying() {
    tenths=20
    while kill -0 "$copier" 2>/dev/null; do
        [ "$((tenths -= 1))" -gt 0 ] || kill -KILL "$copier"
        sleep 0.1
    done
}

[ "$#" -gt 0 ] || fail "no command given; use run-engine.sh CMD..."
[ -n "${MODEL_LOG:-}" ] || fail "MODEL_LOG is not set; name the file that the bencher reads"
mkdir -p -- "$(dirname -- "$MODEL_LOG")"
[ ! -f "$MODEL_LOG" ] || mv -f -- "$MODEL_LOG" "$MODEL_LOG.old"
pipe=$MODEL_LOG.pipe
restart_pipe=$MODEL_LOG.restart
rm -f -- "$pipe" "$restart_pipe"
(umask 077 && true >"$MODEL_LOG" && mkfifo -- "$pipe" "$restart_pipe") ||
    fail "cannot write $MODEL_LOG; make its folder writable for user $(id -u), or change MODEL_LOG"
for file in "$MODEL_LOG" "$MODEL_LOG.old"; do
    [ ! -f "$file" ] || chmod -- "${MODEL_LOG_MODE:-600}" "$file"
done
[ "${MODEL_LOG_MODE:-600}" = 600 ] || chmod -- 622 "$restart_pipe"

# The engine writes to a pipe, not to the file, so that a full disk does not stop it.
(trap '' TERM && exec tee -a -- "$MODEL_LOG") <"$pipe" &
copier=$!
exec 3>"$pipe"
rm -f -- "$pipe"
echo "workergate: starting the engine" >&3

# SIGINT is passed on as SIGTERM: a shell's background jobs ignore SIGINT.
stop_requested=false
engine=
trap 'stop_requested=true signalled=true; kill -TERM "$engine" 2>/dev/null' TERM INT
"$@" >&3 2>&3 3>&- &
engine=$!
exec 3>&-
! "$stop_requested" || kill -TERM "$engine"
keep_log_bounded >/dev/null 2>&1 &
keeper=$!
end_engine_when_asked >/dev/null 2>&1 &
listener=$!

# A signal ends `wait` early, with the signal's status instead of the engine's.
while
    signalled=false
    wait "$engine"
    status=$?
    "$signalled" && [ "$status" -gt 128 ]
do :; done

kill "$keeper" "$listener" 2>/dev/null
rm -f -- "$restart_pipe"
finish_copying
"$stop_requested" ||
    printf '\nworkergate: the engine exited with status %s\n' "$status" | tee -a -- "$MODEL_LOG"
exit "$status"
