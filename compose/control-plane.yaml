# What depends on the control plane. Compose has no "else", so compose.yaml picks a service here by
# a name that ends in "-remote" if REPORT_ADDR is set, and in "-vast" if CONTAINER_ID is. The proxy's
# name has these endings only if PUBLIC_IPADDR is set too, because tickets otherwise name loopback.
services:
  proxy:
    ports: ["${WORKER_HOST:-127.0.0.1}:${WORKER_PORT:-3000}:${WORKER_PORT:-3000}"]
  proxy-remote: &published
    # With no address, Docker publishes on IPv4 and IPv6.
    ports: ["${WORKER_HOST:+${WORKER_HOST}:}${WORKER_PORT:-3000}:${WORKER_PORT:-3000}"]
  proxy-vast: *published
  proxy-remote-vast: *published

  router:
    scale: 1
  router-remote: &absent
    scale: 0
  router-vast: *absent
  router-remote-vast: *absent
