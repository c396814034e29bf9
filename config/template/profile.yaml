description: A model of my own
launch:
  command: python server.py {host} {port}
  packages: []  # for pip, such as [fastapi, uvicorn, torch]
  gpu: false
health: {route: /health}
max_concurrency: 1  # how many requests the server is given at once
routes:
  /predict:
    workload: 100  # the size of a request: a number, a field of the payload, or a hook
    benchmark:
      payload: {text: __RANDOM_WORDS_20__}
