# `deployment` and `service` take the values of LoRAX's chart. docs/deployment.md walks through an install.

# A Hub id or a bucket's folder. Left empty, it comes from deployment.args, or is the launcher's small default.
modelId: ""
jsonLogs: true

deployment:
  image:
    # No image is published. Build one with `make image`, push it, and name it here.
    repository: lorax-server
    tag: "" # the chart's appVersion
    pullPolicy: IfNotPresent
  imagePullSecrets: []
  # The launcher's flags (docs/flags.md). An empty value makes a switch, and a list gives several values.
  #   - {name: --adapter-root, value: gs://acme-models/adapters}
  #   - {name: --adapter-root, value: /data} # the image's root, which any other replaces
  #   - {name: --eager}
  args: []
  # A container's `env`: each has a `name`, and a `value` or a `valueFrom`.
  env: []
  replicas: 1
  # Kubernetes' default starts a new pod first, which takes a spare GPU. With a volume that is not shared, the default
  # here stops the old one first.
  updateStrategy: {}
  # Where neither a request nor a limit is given, a pod requests 2 CPUs and 8Gi of memory.
  resources:
    limits:
      nvidia.com/gpu: "1"
  # Each replaces the chart's own: 30 minutes for /health to pass, then /health for readiness and /live for liveness.
  startupProbe: {}
  readinessProbe: {}
  livenessProbe: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  topologySpreadConstraints: []
  priorityClassName: ""
  additionalLabels: {}
  additionalAnnotations: {}
  additionalPodLabels: {}
  additionalPodAnnotations: {}
  extraVolumes: []
  extraVolumeMounts: []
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
    readOnlyRootFilesystem: true
    capabilities:
      drop: [ALL]

service:
  name: lorax # "" names it for the release, so that a namespace can hold several
  serviceType: ClusterIP
  port: 80
  additionalLabels: {}
  additionalAnnotations: {}

gpu:
  # With a GPU asked for, a pod that cannot use it fails with the reason. `false` serves on the CPU.
  enabled: true
  # GKE's name for the card, such as nvidia-l4 or nvidia-h100-80gb.
  type: ""
  # Run on GKE's Spot nodes.
  spot: false

serviceAccount:
  create: true
  name: "" # the release's; with `create: false`, the namespace's default
  # For Workload Identity through an IAM service account. Roles granted straight to this account need nothing here.
  gcpServiceAccount: ""
  annotations: {}

# Secrets that you made in the release's namespace. One with no name is not used.
secrets:
  hubToken: {name: "", key: hub-token}
  apiKey: {name: "", key: api-key}
  adminKey: {name: "", key: admin-key}
  # The tenants (docs/tenants.md). Pods follow a change to it without a restart.
  keysFile: {name: "", key: keys.toml}
  # With keys, Prometheus and the picker send this one to see adapters in /metrics. With no name, the chart makes it.
  # Name your own if you install through `helm template`, as Argo CD does, or each rendering makes another.
  metricsKey: {name: "", key: metrics-key}

# /data, which holds downloads from the Hub and compiled kernels. Without persistence, each new pod starts empty.
cache:
  persistence:
    enabled: false
    existingClaim: ""
    storageClass: "" # the cluster's default
    size: 100Gi
    accessMode: ReadWriteOnce # several replicas need ReadWriteMany

# Pushing, loading and deleting adapters while the server runs (docs/updates.md). It needs a key in `secrets`.
adapterUpdates:
  enabled: false
  # /state, which holds them. Updates need it. Without updates it serves what it already holds.
  persistence:
    enabled: false
    existingClaim: ""
    storageClass: ""
    size: 100Gi
    accessMode: ReadWriteOnce # several replicas need ReadWriteMany

# Give the persistent volumes to the server's user, in an init container that runs as root. Volumes that ignore fsGroup
# need it, such as Filestore and other NFS shares.
chownVolumes: false

# /dev/shm. What it holds counts as the pod's memory.
sharedMemory: 1Gi

drain:
  # How long a pod that is being removed goes on taking requests, while load balancers learn of it. Those that are
  # running then get 90 seconds more.
  delaySeconds: 30

disruptionBudget:
  enabled: true
  maxUnavailable: 1

autoscaling:
  enabled: false
  minReplicas: 1
  maxReplicas: 4
  # Waiting requests for each replica.
  targetQueueLength: 8
  # Running requests for each replica. A busy server has an empty queue until it is full, so without this the
  # autoscaler removes replicas until a queue forms again.
  targetRunningRequests: null
  # Who turns metrics into the custom metrics API: `stackdriver` on GKE, or `prometheus-adapter`.
  adapter: stackdriver
  # A replica takes minutes to start, and the queue stays long meanwhile.
  behavior:
    scaleUp:
      stabilizationWindowSeconds: 30
      policies: [{type: Pods, value: 2, periodSeconds: 180}]
    scaleDown:
      stabilizationWindowSeconds: 600
      policies: [{type: Pods, value: 1, periodSeconds: 300}]

monitoring:
  enabled: false
  # PodMonitoring for GKE's managed Prometheus, or PodMonitor for the Prometheus Operator.
  kind: PodMonitoring
  interval: 15s
  # Also install files/alerts.yaml, as Rules or as a PrometheusRule.
  alerts: true
  # For both objects. The Prometheus Operator finds them by label.
  additionalLabels: {}

# files/dashboard.json, in a ConfigMap for Grafana's sidecar.
dashboard:
  enabled: false
  labels:
    grafana_dashboard: "1"

# The Gateway API Inference Extension, which sends a request to a replica that holds its adapter.
gateway:
  enabled: false
  # Gateways that exist, such as [{name: shared, namespace: infra}]. With none, the chart makes one.
  parentRefs: []
  # For the one that it makes. gke-l7-rilb is reached from the VPC; gke-l7-regional-external-managed, from anywhere.
  className: gke-l7-rilb
  # A TLS Secret. With one, that gateway listens for HTTPS on 443 instead of HTTP on 80.
  tlsSecret: ""
  hostnames: []
  # `gke` sets health checks and timeouts by GKE's policies; `other` sets the timeout on the route.
  provider: gke
  # The longest answer, streams included.
  timeoutSeconds: 600
  # What is routed besides `/`. /metrics shows the load to anyone, so it is left out, as is /ui, which reads it.
  # So are the routes that act on one replica, such as /pause: the gateway could send /resume to another.
  pathPrefixes:
    [/generate, /generate_stream, /invocations, /tokenize, /detokenize, /v1, /adapters, /info, /health, /docs, /api-doc,
     /inference, /load_lora_adapter, /server_info, /version, /embed, /classify, /classify_batch]
  picker:
    image: ghcr.io/llm-d/llm-d-router-endpoint-picker:v0.10.0
    # FailOpen sends requests to any replica while the picker is down.
    failureMode: FailOpen
    # Each scorer gives a replica 0 to 1. One that holds the adapter gets 1 and one with room for it 0.8, so at these
    # weights the adapter is worth half of having the shortest queue, and a busy adapter spreads. 0 removes a scorer.
    scorers:
      lora-affinity-scorer: 5
      queue-scorer: 2
      kv-cache-utilization-scorer: 2
      prefix-cache-scorer: 1
    extraArgs: []
    resources:
      requests: {cpu: "1", memory: 1Gi}
    nodeSelector: {}
    tolerations: []
