description: The 2024 ComfyUI worker, with Stable Diffusion 3 or Flux
engine_url: http://127.0.0.1:38188
model_log: /var/log/portal/comfyui.log
requires: [COMFY_MODEL]
max_concurrency: 1
stall_seconds: 14400  # A job may be any workflow, and shows no progress until it is done.
log:
  ready: ["To see the GUI go to: http://127.0.0.1:18188"]
  error: [MetadataIncompleteBuffer, "Value not in list: unet_name"]
  info: ["Downloading:"]
routes:
  /prompt:
    stops_on_disconnect: never
    engine_path: /runsync
    parse: workergate.engines.comfyui_legacy:parse_prompt
    workload: workergate.engines.comfyui_legacy:workload
    likeness: workergate.engines.comfyui_legacy:likeness
    response: workergate.engines.comfyui_legacy:inline_pictures
    benchmark:
      payload: workergate.engines.comfyui_legacy:prompt_sample
      delivered: workergate.engines.comfyui_legacy:check_pictures
  /custom-workflow:
    stops_on_disconnect: never
    engine_path: /runsync
    parse: workergate.engines.comfyui_legacy:parse_workflow
    workload: workergate.engines.comfyui_legacy:workload
    likeness: workergate.engines.comfyui_legacy:likeness
    response: workergate.engines.comfyui_legacy:inline_pictures
launch:
  # The `v2` tags lack the /runsync API, and SERVERLESS=true would switch it off.
  image: ghcr.io/ai-dock/comfyui:pytorch-2.1.2-py3.10-cuda-12.1.0-runtime-22.04
  warning: No working base is known for comfyui. The default one predates SD3 and Flux, and updates
    itself to a ComfyUI that its PyTorch cannot run. Give --base, or use comfyui-json.
  command: env SERVERLESS=false init.sh
  environment:
    CF_QUICK_TUNNELS: false
  loopback_ports: [38188]
