# The profiles for ComfyUI behind ai-dock's API wrapper extend this file. It is not a profile
# itself.
engine_url: http://127.0.0.1:18288
model_log: /var/log/portal/comfyui.log
max_concurrency: 1
max_queue_time: 10
stall_seconds: 3900  # A job shows no progress, and the wrapper gives up on it after an hour.
health: {route: /health, needs_ready_line: true}
log:
  ready: ["To see the GUI go to: "]
  error: [MetadataIncompleteBuffer, "Value not in list: "]
  fatal: ["[ERROR] Provisioning Script failed"]
  info: ['"message":"Downloading']
metrics:
  route: /queue-info
  waiting: [preprocess_queue_size, generation_queue_size, postprocess_queue_size]
routes:
  /generate/sync:
    parse: workergate.engines.comfyui:parse_job
    likeness: workergate.engines.comfyui_likeness:job_likeness
    response: workergate.engines.comfyui:restore_id
    cancel: workergate.engines.comfyui:stop_job
    progress: workergate.engines.comfyui:job_progress
    stops_on_disconnect: never
    benchmark:
      vary: workergate.engines.comfyui_seeds:vary_job
      delivered: workergate.engines.comfyui:check_completed
      runs: 1
# ComfyUI's makers publish no image. Vast's holds ComfyUI and the API wrapper, and its entrypoint
# fetches the models of PROVISIONING_SCRIPT, so that entrypoint is run as the engine. The image is
# built for CUDA 13, which needs NVIDIA's driver 580 or newer.
launch:
  image: vastai/comfy:v0.35.0-cuda-13.2-py312
  command: env SERVERLESS=true SUPERVISOR_SKIP_PYWORKER=true sh {images}/serve-comfyui.sh
  environment:
    COMFYUI_API_BASE: http://127.0.0.1:18188  # The wrapper finds ComfyUI here.
    OUTPUT_BASE64_MAX_BYTES: "100000000"  # A video may exceed the wrapper's default of 10 MB.
    # The wrapper keeps each reply in memory this long, which is just over its longest job.
    API_CACHE_TTL: "4000"
  loopback_ports: [18288]
