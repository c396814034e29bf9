#!/bin/bash
# healthcheck.sh [HOST:]PORT PATH TEXT: passes if the reply to GET PATH holds TEXT.
# It runs every few seconds, so it starts no other program.
set -eu

address=$1
[[ $address == *:* ]] || address=127.0.0.1:$address
exec 3<>"/dev/tcp/${address%:*}/${address#*:}"
# Bash writes line by line, and a server that speaks TLS may hang up after the first.
trap '' PIPE
printf 'GET %s HTTP/1.0\r\nHost: localhost\r\n\r\n' "$2" >&3 2>/dev/null || true

# Until TEXT, the end of the reply, or three seconds of silence, which is a status above 128.
status=0 reply=
while [[ $status == 0 ]]; do
    line=
    read -r -t 3 line <&3 2>/dev/null || status=$?
    reply+=$line
    [[ $line != *"$3"* ]] || exit 0
done

# A proxy or a router that speaks TLS shows that it is running by hanging up on plain HTTP.
[[ ($2 == /ping || $2 == /pubkey/ && -n ${TLS_CERT_FILE:-}) && $status -le 128 && $reply != HTTP* ]]
