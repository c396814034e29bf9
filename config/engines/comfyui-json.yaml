extends: _comfyui-wrapper.yaml
description: ComfyUI, with any workflow
model_log: /var/log/portal/api-wrapper.log
health:
  ready_check: {route: /health, hook: workergate.engines.comfyui:is_ready}
log:
  ready: [BACKENDS_READY]
  error: []
  fatal:
    [BACKENDS_READY_TIMEOUT, BACKEND_UNRECOVERABLE, Application startup failed,
     "[ERROR] Provisioning Script failed"]
  info: []
routes:
  /generate/sync:
    workload: 100
    benchmark: {payload: workergate.engines.comfyui_benchmark:sample_job, runs: 8}
