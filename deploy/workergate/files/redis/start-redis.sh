# Made by `make format` from config/start-redis.sh.
# Helm reads only the chart's own folder.
#!/bin/sh
# Usage: start-redis.sh DATA_DIR [OPTIONS OF redis-server]
# Redis would never start on a damaged file, such as a power cut leaves, so that is cut first.
set -u

config=$(cd "$(dirname "$0")" && pwd)/redis.conf
cd "$1" || exit
shift

# The data holds the tickets of sessions, and DATA_DIR may be open to every user.
umask 077
chmod -f go= appendonlydir appendonly.aof damaged-redis-data

mend() {
    command -v redis-check-aof >/dev/null || return
    # The tool "repairs" a manifest that it does not recognise by emptying it.
    echo y | redis-check-aof --fix "$1" >/dev/null && [ -s "$1" ] && return
    rm -rf damaged-redis-data
    mv "${1%/*}" damaged-redis-data
    echo "the data is beyond repair; it is kept in $PWD/damaged-redis-data, and Redis starts empty"
}

[ -f appendonlydir/appendonly.aof.manifest ] && mend appendonlydir/appendonly.aof.manifest
[ -s appendonly.aof ] && mend appendonly.aof # Redis 6
exec redis-server "$config" "$@"
