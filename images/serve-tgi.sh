#!/bin/sh
# serve-tgi.sh [ARGUMENT...]: TGI's launcher, which reads LOG_LEVEL too. It takes "warning" for the
# name of a module, and then logs nothing at all.
case ${LOG_LEVEL:-} in
    [Ww][Aa][Rr][Nn]*) export LOG_LEVEL=warn ;;
esac
exec /tgi-entrypoint.sh "$@"
