{{- if .Values.gateway.enabled }}
{{- $picker := .Values.gateway.picker }}
{{- $name := printf "%s-picker" (include "lorax.name" .) }}
{{- $metadata := include "lorax.metadata" (dict "root" . "name" $name) }}
{{- $plugins := list }}
{{- $weights := list }}
{{- range $scorer, $weight := $picker.scorers }}
  {{- if $weight }}
    {{- $plugins = append $plugins (dict "type" $scorer) }}
    {{- $weights = append $weights (dict "pluginRef" $scorer "weight" $weight) }}
  {{- end }}
{{- end }}
{{- $secret := include "lorax.metricsSecret" . | fromYaml }}
{{- if $secret }}
  {{- /* It can send no header, so the key goes in the path. Kubernetes fills it in from the variable below. */}}
  {{- $plugins = append $plugins (dict "type" "metrics-data-source" "parameters" (dict "path" "/metrics/$(METRICS_KEY)")) }}
{{- end }}
{{- $config := toYaml (dict
  "apiVersion" "llm-d.ai/v1alpha1"
  "kind" "EndpointPickerConfig"
  "plugins" $plugins
  "schedulingProfiles" (list (dict "name" "default" "plugins" $weights))
) }}
apiVersion: apps/v1
kind: Deployment
{{ $metadata }}
spec:
  # It remembers where it sent each prefix, which a second one would not know.
  replicas: 1
  selector:
    matchLabels: {{- include "lorax.pickerSelector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "lorax.pickerSelector" . | nindent 8 }}
    spec:
      serviceAccountName: {{ $name }}
      # Answers stream through it.
      terminationGracePeriodSeconds: {{ include "lorax.graceSeconds" . }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        seccompProfile: {type: RuntimeDefault}
      {{- range $key, $value := merge (pick $picker "nodeSelector" "tolerations") (pick .Values.deployment "imagePullSecrets") }}
      {{- if $value }}{{ toYaml (dict $key $value) | nindent 6 }}{{ end }}
      {{- end }}
      containers:
        - name: picker
          image: {{ quote $picker.image }}
          args:
            - --pool-name={{ include "lorax.name" . }}
            - --pool-namespace={{ .Release.Namespace }}
            - {{ printf "--config-text=%s" $config | quote }}
            - --zap-encoder=json
            - --tracing=false
            # Checking who reads its metrics would take a ClusterRole.
            - --metrics-endpoint-auth=false
            {{- with $picker.extraArgs }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          env:
            - {name: NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
            - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            {{- with $secret }}
            - {name: METRICS_KEY, valueFrom: {secretKeyRef: {{ toJson . }}}}
            {{- end }}
          ports:
            - {name: grpc, containerPort: 9002}
            - {name: grpc-health, containerPort: 9003}
            - {name: metrics, containerPort: 9090}
          readinessProbe:
            grpc: {port: 9003, service: readiness}
            periodSeconds: 2
          livenessProbe:
            grpc: {port: 9003, service: liveness}
            periodSeconds: 10
            failureThreshold: 6
          resources: {{- toYaml $picker.resources | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
---
apiVersion: v1
kind: Service
{{ $metadata }}
spec:
  selector: {{- include "lorax.pickerSelector" . | nindent 4 }}
  ports:
    - {name: grpc, port: 9002, appProtocol: kubernetes.io/h2c}
---
apiVersion: v1
kind: ServiceAccount
{{ $metadata }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
{{ $metadata }}
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list, watch]
  - apiGroups: [inference.networking.k8s.io]
    resources: [inferencepools]
    verbs: [get, list, watch]
  # It watches these wherever their kinds are installed.
  - apiGroups: [llm-d.ai, inference.networking.x-k8s.io]
    resources: [inferenceobjectives, inferencemodelrewrites]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
{{ $metadata }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ quote .Release.Namespace }}}
{{- end }}
