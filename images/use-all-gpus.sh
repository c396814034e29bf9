#!/bin/sh
# use-all-gpus.sh FLAG COMMAND...: runs COMMAND with `FLAG $GPU_COUNT` added, so that the model is
# spread over every card, unless the user has chosen otherwise.
set -eu

flag=$1
shift

plain() {
    printf '%s' "$1" | tr -d '[:space:]' | tr '[:upper:]' '[:lower:]'
}

refuse() {
    echo "Error: $1"
    exit 2
}

for word; do
    case ${word%%=*} in
        -*parallel[-_]size | -[tdp]p | --[tdp]p | -[tdp]p[-_]size | --[tdp]p[-_]size) exec "$@" ;;
    esac
done

wanted=$(plain "${AUTO_PARALLEL:-}")
case ${wanted:=$(plain "${USE_ALL_GPUS:-}")} in
    false | no | off | 0) exec "$@" ;;
    '' | true | yes | on | 1) ;;
    *) refuse "AUTO_PARALLEL or USE_ALL_GPUS is '$wanted'; use true or false" ;;
esac

gpus=$(plain "${GPU_COUNT:-}")
case ${gpus%.0} in
    '' | 0) exec "$@" ;;
    *[!0-9]*) refuse "GPU_COUNT is '$gpus'; use a whole number" ;;
esac
exec "$@" "$flag" "${gpus%.0}"
