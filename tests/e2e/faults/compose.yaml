# Over the real compose.yaml: a fast stand-in engine, a recording stand-in control plane, and
# volumes small enough to fill.

x-stand-in: &stand-in
  image: ${SERVICES_IMAGE}
  pull_policy: never
  working_dir: /stand-in

x-small-disk: &small-disk
  driver_opts: {type: tmpfs, device: tmpfs, o: "size=8m,mode=777"}

# Each check starts a process in its container. test_compose.py tests them.
x-unchecked: &unchecked
  healthcheck: {disable: true}

services:
  proxy: *unchecked
  reporter: *unchecked
  bencher: *unchecked
  redis: *unchecked

  engine:
    <<: [*stand-in, *unchecked]
    command: python -m tests.e2e.faults.stand_ins engine
    deploy: !reset null
    ports: ["127.0.0.1:${ENGINE_PORT}:18000"]
    volumes: ["./tests:/stand-in/tests:ro"]

  # In a profile, so that stopping the bundle leaves it running, and its mounts keep the disks' data.
  control-plane:
    <<: *stand-in
    profiles: [outside]
    init: true
    user: root
    entrypoint: python -m tests.e2e.faults.stand_ins control-plane
    ports: ["127.0.0.1:${RECORDS_PORT}:8001"]
    volumes:
      - ./tests:/stand-in/tests:ro
      - model-log:/disks/model-log
      - redis:/disks/redis
      - state:/disks/state

volumes:
  model-log: *small-disk
  redis: *small-disk
  state: *small-disk
