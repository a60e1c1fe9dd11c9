# The run's TOML: --set-file config=run.toml. The counts of pods and GPUs come from it.
config: ""
# Small files to put beside it, by name: --set-file 'files.my_env\.py=my_env.py'.
files: {}

# Built from deploy/Dockerfile, and pushed to a registry of yours.
image: paceline:latest
imagePullPolicy: IfNotPresent
imagePullSecrets: []

# Each trainer rank gets one, and each worker inference.vllm.tensor_parallel. Empty asks for no GPUs.
gpuResource: nvidia.com/gpu
# What each trainer and worker pod asks of the cluster's RDMA device plugin, such as {rdma/ib: 1}.
# Without a device, NCCL uses TCP between nodes.
rdmaResources: {}

# Empty makes every install or upgrade a new launch. Where the chart is rendered again and again, as by
# Argo CD, set any text here, and change it to launch again.
launch: ""

# How many crashes of one pod are tolerated. Evictions and preemptions do not count.
backoffLimit: 6

# A small pod that removes the pods of an unreachable node, so that their Jobs replace them.
# It gets a Role that may list, patch and delete the pods of the namespace, and list its Jobs.
# Turn it on if you may make Roles.
janitor:
  enabled: false

# Every pod mounts it. It holds the run folder and the Hugging Face cache, and outlives the release.
volume:
  mountPath: /data
  existingClaim: ""
  storageClass: "" # needs ReadWriteMany and file locks
  size: 1Ti

secrets:
  # A Secret of yours, whose keys all become environment variables. It replaces the three below.
  existingSecret: ""
  pacelineToken: "" # empty makes one up
  vllmApiKey: "" # empty makes one up
  hfToken: ""

# Lets only the run's own pods reach each other.
networkPolicy:
  enabled: true
  # With podMonitor.enabled, these peers may reach the metrics ports. A worker's is its only port.
  scrapers:
    - namespaceSelector:
        matchLabels:
          kubernetes.io/metadata.name: monitoring
      podSelector:
        matchLabels:
          app.kubernetes.io/name: prometheus

podMonitor:
  enabled: false # needs the Prometheus Operator
  interval: 15s
  labels: {}

# For all pods. Each role below may set any of these keys for itself; maps are merged, and lists replaced.
pods:
  resources: {}
  env: {} # NAME: value
  annotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""
  runtimeClassName: ""
  serviceAccountName: ""
  volumes: []
  volumeMounts: []
  startupSeconds: 3600 # to download and load the model
  podSecurityContext:
    runAsNonRoot: true
    runAsUser: 1000
    runAsGroup: 1000
    fsGroup: 1000
    fsGroupChangePolicy: OnRootMismatch
    seccompProfile:
      type: RuntimeDefault
  securityContext:
    allowPrivilegeEscalation: false
    capabilities:
      drop: [ALL]

orchestrator: {}
trainer: {}
workers: {}
# Pods that play episodes, beside the orchestrator's own runners. Each holds what its CPU and memory limits allow.
runners:
  count: 0
