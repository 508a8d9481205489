{{/* The parts of the server's pod that combine the chart's settings with the user's. */}}

{{- define "lorax.args" -}}
{{- $args := ternary (list "--json-output") list .Values.jsonLogs }}
{{- range .Values.deployment.args }}
  {{- $args = append $args .name }}
  {{- range kindIs "slice" .value | ternary .value (list .value) }}
    {{- with include "lorax.text" . }}{{ $args = append $args . }}{{ end }}
  {{- end }}
{{- end }}
{{- toYaml $args }}
{{- end }}

{{/* HF_API_TOKEN wins over the Hub token's other names. */}}
{{- define "lorax.secretVariables" -}}
hubToken: HF_API_TOKEN
apiKey: API_KEY
adminKey: ADMIN_KEY
{{- end }}

{{/* Not empty if generating needs a key. */}}
{{- define "lorax.keyed" -}}
{{- $given := include "lorax.givenSettings" . | fromYaml }}
{{- $secrets := .Values.secrets }}
{{- if or $secrets.apiKey.name $secrets.keysFile.name $given.API_KEY $given.VLLM_API_KEY $given.KEYS_FILE }}true{{ end }}
{{- end }}

{{/* The `name` and `key` of the metrics key's Secret, or nothing if there is no need of one. */}}
{{- define "lorax.metricsSecret" -}}
{{- $secret := .Values.secrets.metricsKey }}
{{- if $secret.name }}
  {{- toYaml $secret }}
{{- else if and (include "lorax.keyed" .) (or .Values.monitoring.enabled .Values.gateway.enabled) }}
  {{- toYaml (dict "name" (printf "%s-metrics" (include "lorax.name" .)) "key" $secret.key) }}
{{- end }}
{{- end }}

{{- define "lorax.env" -}}
{{- $own := dict "PORT" (dict "value" (include "lorax.port" .)) }}
{{- if not (hasKey (include "lorax.givenSettings" . | fromYaml) "DEVICE") }}
  {{- $_ := set $own "DEVICE" (dict "value" (ternary "cuda" "cpu" .Values.gpu.enabled)) }}
{{- end }}
{{- if not (hasKey (include "lorax.givenSettings" . | fromYaml) "LORAX_HOSTNAME") }}
  {{- $_ := set $own "LORAX_HOSTNAME" (dict "value" "0.0.0.0") }}
{{- end }}
{{- if .Values.secrets.keysFile.name }}{{ $_ := set $own "KEYS_FILE" (dict "value" "/keys/keys.toml") }}{{ end }}
{{- with include "lorax.metricsSecret" . | fromYaml }}
  {{- $_ := set $own "METRICS_KEY" (dict "valueFrom" (dict "secretKeyRef" .)) }}
{{- end }}
{{- with .Values.modelId }}{{ $_ := set $own "MODEL_ID" (dict "value" .) }}{{ end }}
{{- if .Values.adapterUpdates.enabled }}{{ $_ := set $own "ALLOW_ADAPTER_UPDATES" (dict "value" "true") }}{{ end }}
{{- if .Values.adapterUpdates.persistence.enabled }}{{ $_ := set $own "STATE_DIR" (dict "value" "/state") }}{{ end }}
{{- range $name, $variable := include "lorax.secretVariables" . | fromYaml }}
  {{- $secret := get $.Values.secrets $name }}
  {{- if $secret.name }}{{ $_ := set $own $variable (dict "valueFrom" (dict "secretKeyRef" $secret)) }}{{ end }}
{{- end }}
{{- $env := list }}
{{- range $name, $source := $own }}{{ $env = append $env (set $source "name" $name) }}{{ end }}
{{- range .Values.deployment.env }}
  {{- /* The checks let a variable of ours through only if it is empty or says the same. */}}
  {{- if not (hasKey $own .name) }}
    {{- $env = append $env (empty .valueFrom | ternary (dict "name" .name "value" (include "lorax.text" .value)) .) }}
  {{- end }}
{{- end }}
{{- toYaml $env }}
{{- end }}

{{/* Defaults in values.yaml would be merged into the user's, and could put a request above their limit. */}}
{{- define "lorax.resources" -}}
{{- $resources := deepCopy (.Values.deployment.resources | default dict) }}
{{- $requests := $resources.requests | default dict }}
{{- $limits := $resources.limits | default dict }}
{{- range $name, $amount := dict "cpu" "2" "memory" "8Gi" }}
  {{- if not (or (hasKey $requests $name) (hasKey $limits $name)) }}{{ $_ := set $requests $name $amount }}{{ end }}
{{- end }}
{{- if not .Values.gpu.enabled }}
  {{- $requests = omit $requests "nvidia.com/gpu" }}
  {{- $limits = omit $limits "nvidia.com/gpu" }}
{{- end }}
{{- $_ := set $resources "requests" $requests }}
{{- $_ := set $resources "limits" $limits }}
{{- toYaml $resources }}
{{- end }}

{{- define "lorax.placement" -}}
{{- $selector := deepCopy (.Values.deployment.nodeSelector | default dict) }}
{{- $tolerations := .Values.deployment.tolerations | default list }}
{{- with .Values.gpu }}
  {{- if .enabled }}
    {{- $tolerations = append $tolerations (dict "key" "nvidia.com/gpu" "operator" "Exists" "effect" "NoSchedule") }}
    {{- with .type }}{{ $_ := set $selector "cloud.google.com/gke-accelerator" . }}{{ end }}
  {{- end }}
  {{- if .spot }}
    {{- $_ := set $selector "cloud.google.com/gke-spot" "true" }}
    {{- $tolerations = append $tolerations (dict "key" "cloud.google.com/gke-spot" "operator" "Exists" "effect" "NoSchedule") }}
  {{- end }}
{{- end }}
{{- toYaml (dict "nodeSelector" $selector "tolerations" $tolerations) }}
{{- range $name, $value := pick .Values.deployment "affinity" "topologySpreadConstraints" "priorityClassName" }}
  {{- if $value }}{{ toYaml (dict $name $value) | nindent 0 }}{{ end }}
{{- end }}
{{- end }}

{{/* The delay, the launcher's 90 seconds for running requests, and time to end its children. */}}
{{- define "lorax.graceSeconds" -}}
{{ add .Values.drain.delaySeconds 90 10 }}
{{- end }}
