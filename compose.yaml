# The worker on one Docker host; docs/deploy.md explains it. Settings come from `.env` or the shell.
#
# `depends_on` gives the order of a stop: the proxy drains while everything else still runs. It
# never waits for health, so an engine that loads slowly or fails is reported instead of awaited.
name: workergate

x-container: &container
  restart: unless-stopped
  init: true
  logging:
    driver: json-file
    options: {max-size: 10m, max-file: "3"}

x-confined: &confined
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-health: &health
  interval: 5s
  timeout: 4s
  retries: 3
  start_period: 30s

x-service: &service
  <<: [*container, *confined]
  image: ${SERVICES_IMAGE:-workergate-services}
  pull_policy: never # the reporter builds it
  user: ${SERVICES_USER:-10001:10001}
  tmpfs: [/tmp]
  networks: [default, accounting]
  stop_grace_period: ${DRAIN_SECONDS:-120}s2s
  env_file:
    - {path: "${WORKERGATE_ENV_FILE:-.env}", required: false}
    - compose/settings.env
  # Outside a container, the three hosts say where a port is published, and STATE_DIR what is mounted.
  environment:
    PUBLISHED_HOST: ${WORKER_HOST:-}
    STATUS_PUBLISHED_HOST: ${STATUS_HOST:-127.0.0.1}
    WORKER_HOST: 0.0.0.0
    ROUTER_HOST: 0.0.0.0
    STATUS_HOST: 0.0.0.0
    STATE_DIR: /state
    BACKEND: ${BACKEND:-llama}
    MODEL_SERVER_URL: ${MODEL_SERVER_URL:-http://engine:18000}
    MODEL_LOG: &model-log /var/log/engine/${MODEL_LOG:-model.log}
    WORKERGATE_ENGINE_IMAGE: ${ENGINE_IMAGE:-launch.cpu_image} # for the score's fingerprint
    REDIS_URL: ${REDIS_URL:-redis://redis:6379}
    ROUTER_URL: ${ROUTER_URL:-http${TLS_CERT_FILE:+s}://router:${ROUTER_PORT:-8080}}
    DRAIN_SECONDS: ${DRAIN_SECONDS:-120}
    FORCE_UPDATE_FILE: ${FORCE_UPDATE_FILE:-/state/.force_update}
  volumes:
    - ${STATE_DIR:-state}:/state
    - model-log:/var/log/engine:ro
    - workspace:/workspace:ro
    - ./local:/app/local:ro

services:
  engine:
    <<: *container
    extends: {file: compose/engines.yaml, service: "${BACKEND:-llama}"}
    entrypoint: [sh, /opt/workergate/images/run-engine.sh]
    env_file:
      - {path: "${ENGINE_ENV_FILE:-${WORKERGATE_ENV_FILE:-.env}}", required: false}
      - compose/settings.env
    environment:
      MODEL_LOG: *model-log
      MODEL_LOG_MODE: "644" # the bencher is another user
      # The worker's secrets
      JOB_STORAGE_ACCESS_KEY: ""
      JOB_STORAGE_SECRET_KEY: ""
      MASTER_TOKEN: ""
      PYWORKER_REPO: ""
      REDIS_URL: ""
      ROUTER_API_KEY: ""
      VAST_API_KEY: ""
      WORKER_REPO: ""
    volumes:
      - model-log:/var/log/engine
      - workspace:/workspace
      - ${MODELS_DIR:-./local}:/models:ro
      - ./compose:/opt/workergate/compose:ro
      - ./images:/opt/workergate/images:ro
    healthcheck:
      <<: *health
      start_period: ${LOADING_SECONDS:-3600}s

  redis:
    <<: [*container, *confined]
    image: ${REDIS_IMAGE:-redis:7.4.7-bookworm}
    user: redis
    networks: [accounting] # which the engine, and any code that a model brings, cannot reach
    entrypoint: [sh, /opt/workergate/start-redis.sh, /data, --protected-mode, "no"]
    volumes:
      - redis:/data
      - ./config/start-redis.sh:/opt/workergate/start-redis.sh:ro
      - ./config/redis.conf:/opt/workergate/redis.conf:ro
    healthcheck:
      <<: *health
      test: [CMD, redis-cli, -e, ping]

  router:
    <<: *service
    extends:
      file: compose/control-plane.yaml
      service: router${REPORT_ADDR:+-remote}${CONTAINER_ID:+-vast}
    command: [router]
    depends_on:
      redis: {condition: service_started}
    ports: ["${ROUTER_HOST:-127.0.0.1}:${ROUTER_PORT:-8080}:${ROUTER_PORT:-8080}"]
    healthcheck:
      <<: *health
      test: [CMD, healthcheck, "${ROUTER_PORT:-8080}", /pubkey/, PUBLIC KEY]

  reporter:
    <<: *service
    build:
      context: .
      dockerfile: images/services.Dockerfile
      args:
        PYTHON_IMAGE: ${PYTHON_IMAGE:-python:3.11.14-slim-bookworm}
    command: [reporter]
    depends_on:
      redis: {condition: service_started}
      router: {condition: service_started, required: false}
    ports: ["${STATUS_HOST:-127.0.0.1}:${STATUS_PORT:-9300}:${STATUS_PORT:-9300}"]
    healthcheck:
      <<: *health
      test: [CMD, healthcheck, "${STATUS_PORT:-9300}", /status, '"state"']

  bencher:
    <<: *service
    command: [bencher]
    depends_on:
      engine: {condition: service_started, required: false}
      reporter: {condition: service_started}
    # It has no port, so the reporter is asked whether it hears its heartbeat.
    healthcheck:
      <<: *health
      test: [CMD, healthcheck, "reporter:${STATUS_PORT:-9300}", /status, '"bencher":{"alive":true']

  proxy:
    <<: *service
    extends:
      file: compose/control-plane.yaml
      service: proxy${PUBLIC_IPADDR:+${REPORT_ADDR:+-remote}${CONTAINER_ID:+-vast}}
    command: [proxy]
    depends_on:
      bencher: {condition: service_started}
    healthcheck:
      <<: *health
      test: [CMD, healthcheck, "${WORKER_PORT:-3000}", /ping, pong]

networks:
  accounting: {internal: true}

volumes:
  model-log:
  redis:
  state:
  workspace:
