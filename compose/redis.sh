#!/bin/sh
# Redis for the services. It would never start on a damaged file, so that is cut at the damage.
set -u

cd /data || exit
manifest=appendonlydir/appendonly.aof.manifest

# The tool "repairs" a manifest that it does not recognise by emptying it.
repair() {
    echo y | redis-check-aof --fix "$manifest" >/dev/null && [ -s "$manifest" ]
}

if [ -f "$manifest" ] && ! repair; then
    rm -rf damaged
    mv appendonlydir damaged
    echo "Redis's data is beyond repair; it is kept in /data/damaged, and Redis starts empty"
fi
exec redis-server /opt/workergate/redis.conf --dir /data --protected-mode no
