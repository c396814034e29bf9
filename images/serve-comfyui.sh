#!/bin/sh
# serve-comfyui.sh: runs the entrypoint of Vast's ComfyUI image.
# That asks Vast's console for a certificate, and waits minutes for it where the call is dropped.
# Vast sets VAST_CONTAINERLABEL on its own instances.
[ -n "${VAST_CONTAINERLABEL:-}" ] || set -- --no-cert-gen
exec /opt/instance-tools/bin/entrypoint.sh "$@"
