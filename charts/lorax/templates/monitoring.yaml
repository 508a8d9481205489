{{- $monitoring := .Values.monitoring }}
{{- if $monitoring.enabled }}
{{- $managed := eq $monitoring.kind "PodMonitoring" }}
{{- $version := ternary "monitoring.googleapis.com/v1" "monitoring.coreos.com/v1" $managed }}
{{- $metadata := include "lorax.metadata" (dict "root" . "labels" $monitoring.additionalLabels) }}
{{- $secret := include "lorax.metricsSecret" . | fromYaml }}
apiVersion: {{ $version }}
kind: {{ $monitoring.kind }}
{{ $metadata }}
spec:
  selector:
    matchLabels: {{- include "lorax.serverSelector" . | nindent 6 }}
  {{ ternary "endpoints" "podMetricsEndpoints" $managed }}:
    - port: http
      path: /metrics
      interval: {{ $monitoring.interval }}
      {{- with $secret }}
      authorization:
        type: Bearer
        credentials: {{ ternary (dict "secret" .) . $managed | toJson }}
      {{- end }}
      # Its labels list adapters, so every change of load would store a new series.
      {{ ternary "metricRelabeling" "metricRelabelings" $managed }}:
        - {action: drop, sourceLabels: [__name__], regex: "vllm:lora_requests_info"}
{{- if and $managed $secret }}
{{- $name := printf "%s-metrics" (include "lorax.name" .) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
{{ include "lorax.metadata" (dict "root" . "name" $name) }}
rules:
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [{{ quote $secret.name }}]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
{{ include "lorax.metadata" (dict "root" . "name" $name) }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
# GKE's collector, on Standard and on Autopilot clusters.
subjects:
  - {kind: ServiceAccount, name: collector, namespace: gmp-system}
  - {kind: ServiceAccount, name: collector, namespace: gke-gmp-system}
{{- end }}
{{- if $monitoring.alerts }}
{{- /* The `job` that each collector gives these pods, so that a release's rules see only its own. */}}
{{- $job := ternary (include "lorax.name" .) (printf "%s/%s" .Release.Namespace (include "lorax.name" .)) $managed }}
---
apiVersion: {{ $version }}
kind: {{ ternary "Rules" "PrometheusRule" $managed }}
{{ $metadata }}
spec: {{- .Files.Get "files/alerts.yaml" | replace `job="lorax"` (printf "job=%q" $job) | fromYaml | toYaml | nindent 2 }}
{{- end }}
{{- end }}
