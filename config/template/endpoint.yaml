# An endpoint on Vast. Put the name of your account on Docker Hub below, and run this here:
#   workergate build PROFILE-FILE --tag YOUR-ACCOUNT/MODEL-NAME:1
#   docker push YOUR-ACCOUNT/MODEL-NAME:1
#   workergate deploy endpoint.yaml
name: MODEL-NAME
image: YOUR-ACCOUNT/MODEL-NAME:1
gpus: gpu_ram>=8 num_gpus=1 dph_total<=0.5  # Vast's search syntax; dph_total is dollars an hour
disk_gb: 40
max_workers: 1
# min_load: 1  # keeps one worker running, so that no request waits for a start
# env:
#   HF_TOKEN: ${HF_TOKEN}
# registry:  # for a private image
#   user: YOUR-ACCOUNT
#   password: ${REGISTRY_TOKEN}
