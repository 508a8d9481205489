{{- $secret := include "lorax.metricsSecret" . | fromYaml }}
{{- if and $secret (not .Values.secrets.metricsKey.name) }}
{{- /* An upgrade keeps the key, since running pods do not reread it. */}}
{{- $kept := lookup "v1" "Secret" .Release.Namespace $secret.name | dig "data" $secret.key "" }}
apiVersion: v1
kind: Secret
{{ include "lorax.metadata" (dict "root" . "name" $secret.name) }}
data:
  {{ $secret.key }}: {{ $kept | default (randAlphaNum 32 | b64enc) | quote }}
{{- end }}
