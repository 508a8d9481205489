# The choices that all-features-values.yaml could not make at the same time: no GPU, and nothing of GKE's.
deployment:
  image: {repository: registry.example.com/lorax-server, tag: 20260101}
  updateStrategy: {type: Recreate}
  livenessProbe: {tcpSocket: {port: http}}
jsonLogs: false
gpu: {enabled: false}
service: {serviceType: NodePort, port: 8080}
serviceAccount: {create: false}
secrets:
  keysFile: {name: tenants, key: tenants.toml}
  metricsKey: {name: scraping}
cache:
  persistence: {enabled: true, existingClaim: models, accessMode: ReadWriteMany}
drain: {delaySeconds: 0}
disruptionBudget: {maxUnavailable: 25%}
autoscaling: {enabled: true, adapter: prometheus-adapter}
monitoring: {enabled: true, kind: PodMonitor, additionalLabels: {release: prometheus}}
gateway:
  enabled: true
  provider: other
  parentRefs: [{name: shared, namespace: infra}]
  picker:
    scorers: {prefix-cache-scorer: 0}
    extraArgs: [--v=2]
    nodeSelector: {pool: system}
    tolerations: [{key: system, operator: Exists}]
