# Every feature at once, on GKE.
modelId: meta-llama/Llama-3.1-8B-Instruct
deployment:
  image: {repository: us-central1-docker.pkg.dev/example/images/lorax-server, tag: 0.2.0}
  imagePullSecrets: [{name: registry}]
  args:
    - {name: --adapter-root, value: gs://example-adapters/}
    - {name: --adapter-root, value: /adapters}
    - {name: --served-model-name, value: [base, llama]}
    - {name: --max-batch-total-tokens, value: 1000000}
    - {name: --prefix-caching, value: false}
  env:
    - {name: MAX_CONCURRENT_REQUESTS, value: 512}
    - {name: LOG_LEVEL, valueFrom: {configMapKeyRef: {name: logging, key: level, optional: true}}}
  resources:
    limits: {memory: 24Gi}
  nodeSelector: {cloud.google.com/gke-nodepool: gpus}
  tolerations: [{key: team, value: search, effect: NoSchedule}]
  affinity:
    nodeAffinity:
      requiredDuringSchedulingIgnoredDuringExecution:
        nodeSelectorTerms:
          - matchExpressions: [{key: kubernetes.io/arch, operator: In, values: [amd64]}]
  topologySpreadConstraints:
    - maxSkew: 1
      topologyKey: topology.kubernetes.io/zone
      whenUnsatisfiable: ScheduleAnyway
      labelSelector: {matchLabels: {team: search}}
  priorityClassName: serving
  additionalLabels: {team: search}
  additionalAnnotations: {example.com/owner: search}
  additionalPodLabels: {team: search}
  additionalPodAnnotations: {example.com/owner: search}
  extraVolumes: [{name: adapters, persistentVolumeClaim: {claimName: trained, readOnly: true}}]
  extraVolumeMounts: [{name: adapters, mountPath: /adapters, readOnly: true}]
service:
  name: ""
  additionalLabels: {team: search}
  additionalAnnotations: {example.com/owner: search}
gpu: {type: nvidia-l4, spot: true}
serviceAccount: {gcpServiceAccount: lorax@example.iam.gserviceaccount.com}
secrets:
  hubToken: {name: lorax}
  apiKey: {name: lorax}
  adminKey: {name: lorax}
  keysFile: {name: lorax}
cache:
  persistence: {enabled: true, storageClass: standard-rwx, size: 1Ti, accessMode: ReadWriteMany}
adapterUpdates:
  enabled: true
  persistence: {enabled: true, storageClass: standard-rwx, size: 1Ti, accessMode: ReadWriteMany}
chownVolumes: true
autoscaling: {enabled: true, minReplicas: 2, maxReplicas: 8, targetRunningRequests: 96}
monitoring: {enabled: true}
dashboard: {enabled: true}
gateway:
  enabled: true
  className: gke-l7-regional-external-managed
  tlsSecret: lorax-tls
  hostnames: [lorax.example.com]
