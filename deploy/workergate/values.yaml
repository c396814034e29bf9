# docs/deploy.md explains the chart.

# The image of the proxy, the reporter, the bencher and the router. Build it and push it yourself.
image: ""
redisImage: redis:7.4.7-bookworm
imagePullSecrets: []

# One Deployment for each entry. Each takes the keys of `defaults`.
models: {}
#   qwen:
#     backend: vllm
#     model: Qwen/Qwen3-8B
#     gpus: 1

defaults:
  backend: ""       # a built-in profile, as for BACKEND
  profile: ""       # or the path of your own, as for ENGINE_PROFILE
  files: {}         # by name, the text of files that every container finds in local/
  model: ""         # MODEL_NAME, which clients ask for; if empty, the entry's name
  image: ""         # the engine's; if empty, the profile's
  replicas: 1
  gpus: 0
  env: {}           # settings of the worker, and variables of the engine
  secretEnv: []     # names of Secrets with more of those, such as HF_TOKEN
  resources: {}     # the engine's, beside its GPUs
  # The volume for downloaded models; if empty, the pod's own. For example
  # {persistentVolumeClaim: {claimName: models}}, which must be ReadWriteMany with several nodes.
  workspace: {}
  nodeSelector: {}
  tolerations: []
  runtimeClassName: ""
  maxUnavailable: 0 # an update first adds a pod. Without a spare GPU, use 1
  autoscaling:      # with KEDA
    enabled: false
    minReplicas: 1
    maxReplicas: 4

# Models that Vast serves, alone or when their own pods are busy. docs/vast.md explains this.
vast:
  endpoints: {}       # the endpoint's name, by the model's
  existingSecret: ""  # a Secret whose `api-key` is your Vast account's key

router:
  replicas: 2
  maxReplicas: 4    # workers report to so many addresses, and a change replaces them all
  serviceType: ClusterIP
  serviceAnnotations: {}  # such as your cloud's for an internal load balancer
  sessionAffinity: ""     # ClientIP or None; if empty, None for a LoadBalancer, which AWS requires
  targetUtilisation: 0.7
  tlsSecret: ""           # a kubernetes.io/tls Secret. With it, the routers speak only TLS
  tlsServerName: ""       # a name in that certificate, by which workers and Prometheus verify it
  tlsPublic: false        # true if a public authority signs it. Otherwise the Secret needs a ca.crt
  env: {}                 # settings, such as JOB_STORAGE and JOB_ALLOWED_HOSTS
  secretEnv: []           # names of Secrets with more of those, such as the keys of an S3 bucket

# Shares and limits, by the name of a team's key. A change restarts nothing.
teams: {}
#   red: {share: 3, requests_per_minute: 600, tokens_per_minute: 50000, tokens_per_month: 9000000}
#   blue: {models: [Qwen/Qwen3-8B]}

# The routers keep the teams' limits and usage here, and the fleet's jobs.
redis:
  size: 1Gi
  storageClassName: ""  # if empty, the cluster's default
  volume: {}            # in place of the chart's claim. With {emptyDir: {}}, they go with the pod
  existingSecret: ""    # in place of the chart's Redis, a Secret whose `url` names your own

# For each of our own containers
resources:
  requests: {cpu: 50m, memory: 80Mi}
drainSeconds: 120

keys:
  named: {}           # further API keys, by name
  existingSecret: ""  # in place of the one that the chart makes

networkPolicy:
  enabled: true
  monitoring:         # who may read the workers' status and metrics
    - namespaceSelector: {}
      podSelector: {matchLabels: {app.kubernetes.io/name: prometheus}}
  ticketClients: []   # who may call workers directly, as Vast's client does

monitoring:
  enabled: false      # PodMonitors and alert rules for the Prometheus Operator, and a dashboard
  labels: {}          # by which your Prometheus selects them
  prometheusUrl: ""   # where KEDA asks
