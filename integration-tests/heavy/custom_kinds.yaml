# The fields that the chart may use in kinds that Kubernetes does not have. We wrote these from their makers'
# definitions, which no package registry carries, so they catch a slip in a template and not a mistake of ours about a
# kind. A field is a type, a list of one shape, or a mapping; `?` marks an optional one, and `a|b` a choice.
inference.networking.k8s.io/v1:
  InferencePool:
    selector: &selector {matchLabels: labels}
    targetPorts: [{number: integer}]
    endpointPickerRef: {name: string, port: {number: integer}, "failureMode?": FailOpen|FailClose}
gateway.networking.k8s.io/v1:
  Gateway:
    gatewayClassName: string
    listeners:
      - name: string
        port: integer
        protocol: HTTP|HTTPS
        tls?: {mode: Terminate|Passthrough, certificateRefs: [{name: string}]}
  HTTPRoute:
    parentRefs: [{name: string, "namespace?": string, "sectionName?": string}]
    hostnames?: [string]
    rules:
      - matches: [{path: {type: Exact|PathPrefix, value: string}}]
        backendRefs: [{group: string, kind: string, name: string, "port?": integer}]
        timeouts?: {request: string}
networking.gke.io/v1:
  HealthCheckPolicy:
    targetRef: &target {group: string, kind: string, name: string}
    default:
      checkIntervalSec: integer
      timeoutSec: integer
      config: {type: HTTP|HTTPS, httpHealthCheck: {requestPath: string, port: integer}}
  GCPBackendPolicy:
    targetRef: *target
    default: {timeoutSec: integer, connectionDraining: {drainingTimeoutSec: integer}}
monitoring.googleapis.com/v1:
  PodMonitoring:
    selector: *selector
    endpoints:
      - port: string
        path: string
        interval: string
        authorization?: {type: string, credentials: {secret: {name: string, key: string}}}
        metricRelabeling: &relabeling [{action: drop|keep, sourceLabels: [string], regex: string}]
  Rules: &rules
    groups:
      - name: string
        interval: string
        rules: [{alert: string, expr: string, "for?": string, labels: labels, annotations: labels}]
monitoring.coreos.com/v1:
  PodMonitor:
    selector: *selector
    podMetricsEndpoints:
      - port: string
        path: string
        interval: string
        authorization?: {type: string, credentials: {name: string, key: string}}
        metricRelabelings: *relabeling
  PrometheusRule: *rules
