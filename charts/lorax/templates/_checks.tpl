{{/* Refuses values that pass the schema and still could not work, or would lose adapters. */}}
{{- define "lorax.checks" -}}
{{- $values := .Values }}
{{- $repository := $values.deployment.image.repository }}
{{- if regexMatch "(^|/)predibase/lorax($|[@:])" $repository }}
  {{- fail (printf "%s is LoRAX's image, and this chart needs lorax-server's: build it with `make image`, push it, and set deployment.image.repository and deployment.image.tag" $repository) }}
{{- end }}

{{- $given := include "lorax.givenSettings" . | fromYaml }}
{{- $updates := "set adapterUpdates.enabled and adapterUpdates.persistence, so that pushed adapters outlive the pod" }}
{{- $remedies := dict
  "ALLOW_ADAPTER_UPDATES" $updates
  "VLLM_ALLOW_RUNTIME_LORA_UPDATING" $updates
  "STATE_DIR" $updates
}}
{{- if ne (dig "PORT" "value" "8000" $given) (include "lorax.port" .) }}
  {{- $_ := set $remedies "PORT" "set service.port; probes and routes expect the pod on port 8000" }}
{{- end }}
{{- if $values.modelId }}
  {{- $_ := set $remedies "MODEL_ID" "keep modelId, or the other way round" }}
{{- end }}
{{- range $name, $variable := include "lorax.secretVariables" . | fromYaml }}
  {{- if (get $values.secrets $name).name }}
    {{- $_ := set $remedies $variable (printf "keep secrets.%s, or the other way round" $name) }}
  {{- end }}
{{- end }}
{{- if $values.secrets.keysFile.name }}
  {{- $_ := set $remedies "KEYS_FILE" "keep secrets.keysFile, or the other way round" }}
{{- end }}
{{- if include "lorax.metricsSecret" . }}
  {{- $_ := set $remedies "METRICS_KEY" "set secrets.metricsKey, so that Prometheus and the picker get it too" }}
{{- end }}
{{- range $variable, $remedy := $remedies }}
  {{- with get $given $variable }}
    {{- fail (printf "the chart sets what %s would: remove it and %s" .where $remedy) }}
  {{- end }}
{{- end }}

{{- if and $values.adapterUpdates.enabled (not $values.adapterUpdates.persistence.enabled) }}
  {{- fail "adapterUpdates.enabled needs persistent storage, or pushed adapters would be lost with their pod: set adapterUpdates.persistence.enabled" }}
{{- end }}
{{- $several := gt (include "lorax.mostReplicas" . | int) 1 }}
{{- $strategy := $values.deployment.updateStrategy }}
{{- $surges := and $strategy (ne (dig "type" "" $strategy) "Recreate") (not (has (dig "rollingUpdate" "maxSurge" 1 $strategy | toString) (list "0" "0%"))) }}
{{- range $section := list "cache" "adapterUpdates" }}
  {{- $volume := (get $values $section).persistence }}
  {{- if and $volume.existingClaim (not $volume.enabled) }}
    {{- fail (printf "%s.persistence.existingClaim would not be mounted: set %s.persistence.enabled" $section $section) }}
  {{- end }}
  {{- if include "lorax.unshared" (list $ $volume) }}
    {{- $remedy := printf "set %s.persistence.accessMode to ReadWriteMany, with a storageClass or an existingClaim that is (on GKE, Filestore's standard-rwx)" $section }}
    {{- if $several }}
      {{- fail (printf "there can be several replicas, and they could not all reach the volume of %s: %s, or run one replica" $section $remedy) }}
    {{- else if $surges }}
      {{- fail (printf "deployment.updateStrategy starts a second pod, which could not reach the volume of %s: remove it, or %s" $section $remedy) }}
    {{- end }}
  {{- end }}
{{- end }}

{{- if and $values.adapterUpdates.enabled (not (or (include "lorax.keyed" .) $values.secrets.adminKey.name $given.ADMIN_KEY)) }}
  {{- fail "adapterUpdates.enabled needs a key, or anyone who can reach the server could change its adapters: set secrets.adminKey.name" }}
{{- end }}

{{- with $values.autoscaling }}
  {{- if and .enabled (gt (int .minReplicas) (int .maxReplicas)) }}
    {{- fail "autoscaling.minReplicas is above autoscaling.maxReplicas: raise the latter" }}
  {{- end }}
  {{- if and .enabled (eq .adapter "stackdriver") (not (and $values.monitoring.enabled (eq $values.monitoring.kind "PodMonitoring"))) }}
    {{- fail "autoscaling would get no metrics: set monitoring.enabled with the kind PodMonitoring, or choose another autoscaling.adapter" }}
  {{- end }}
{{- end }}
{{- end }}

{{/* What deployment.args and deployment.env set, by the name of the flag's variable: {PORT: {value, where}}. */}}
{{- define "lorax.givenSettings" -}}
{{- $given := dict }}
{{- range .Values.deployment.env }}
  {{- $value := include "lorax.text" .value }}
  {{- if or $value .valueFrom }}
    {{- $_ := set $given .name (dict "value" $value "where" (printf "%s in deployment.env" .name)) }}
  {{- end }}
{{- end }}
{{- range .Values.deployment.args }}
  {{- $parts := splitn "=" 2 .name }}
  {{- $flag := get (dict "-p" "--port" "--model" "--model-id") $parts._0 | default $parts._0 }}
  {{- $value := $parts._1 | default (include "lorax.text" .value) }}
  {{- $_ := set $given (trimPrefix "--" $flag | replace "-" "_" | upper) (dict "value" $value "where" (printf "%s in deployment.args" $parts._0)) }}
{{- end }}
{{- toYaml $given }}
{{- end }}

{{- define "lorax.mostReplicas" -}}
{{ ternary .Values.autoscaling.maxReplicas .Values.deployment.replicas .Values.autoscaling.enabled | int }}
{{- end }}

{{/* Not empty if only one node can write to this volume. Takes the root and a `persistence` block. */}}
{{- define "lorax.unshared" -}}
{{- $root := first . }}
{{- $volume := last . }}
{{- $modes := list $volume.accessMode }}
{{- with $volume.existingClaim }}
  {{- /* The claim knows better than the values do. `helm template` cannot ask it. */}}
  {{- with lookup "v1" "PersistentVolumeClaim" $root.Release.Namespace . }}{{ $modes = .spec.accessModes }}{{ end }}
{{- end }}
{{- if and $volume.enabled (not (has "ReadWriteMany" $modes)) }}true{{ end }}
{{- end }}
