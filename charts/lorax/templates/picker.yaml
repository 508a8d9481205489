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
{{- $config := toYaml (dict
  "apiVersion" "llm-d.ai/v1alpha1"
  "kind" "EndpointPickerConfig"
  "plugins" $plugins
  "schedulingProfiles" (list (dict "name" "default" "plugins" $weights))
) }}
apiVersion: v1
kind: ConfigMap
{{ $metadata }}
data:
  picker.yaml: | {{- $config | nindent 4 }}
---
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
      annotations:
        # It reads its configuration only at start.
        checksum/config: {{ sha256sum $config | quote }}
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
            - --config-file=/config/picker.yaml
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
          volumeMounts:
            - {name: config, mountPath: /config, readOnly: true}
      volumes:
        - name: config
          configMap: {name: {{ $name }}}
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
