#!/bin/sh
# Redis for the services. It would never start on a damaged file, so that is cut at the damage.
set -u

cd /data || exit
manifest=appendonlydir/appendonly.aof.manifest
if [ -f "$manifest" ] && ! redis-check-aof "$manifest" >/dev/null; then
    echo y | redis-check-aof --fix "$manifest" || {
        rm -rf damaged
        mv appendonlydir damaged
        echo "Redis's data is beyond repair; it is kept in /data/damaged, and Redis starts empty"
    }
fi
exec redis-server /opt/workergate/redis.conf --dir /data --protected-mode no
