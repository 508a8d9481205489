{{- include "lorax.checks" . }}
{{- $deployment := .Values.deployment }}
{{- $cache := .Values.cache.persistence }}
{{- $state := .Values.adapterUpdates.persistence }}
apiVersion: apps/v1
kind: Deployment
{{ include "lorax.metadata" (dict "root" . "labels" $deployment.additionalLabels "annotations" $deployment.additionalAnnotations) }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ $deployment.replicas }}
  {{- end }}
  # Time for a new node, the image and the startup probe.
  progressDeadlineSeconds: 2700
  {{- if $deployment.updateStrategy }}
  strategy: {{- toYaml $deployment.updateStrategy | nindent 4 }}
  {{- else if or (include "lorax.unshared" (list . $cache)) (include "lorax.unshared" (list . $state)) }}
  # Not Recreate, to which a Deployment that exists cannot change in a server-side apply.
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  {{- end }}
  selector:
    matchLabels: {{- include "lorax.serverSelector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- merge (include "lorax.serverSelector" . | fromYaml) ($deployment.additionalPodLabels | default dict) | toYaml | nindent 8 }}
      {{- with $deployment.additionalPodAnnotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: {{ include "lorax.serviceAccountName" . | quote }}
      automountServiceAccountToken: false
      # Every flag has a variable, and a Service's name must not set one.
      enableServiceLinks: false
      terminationGracePeriodSeconds: {{ include "lorax.graceSeconds" . }}
      securityContext: {{- toYaml $deployment.podSecurityContext | nindent 8 }}
      {{- with $deployment.imagePullSecrets }}
      imagePullSecrets: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- include "lorax.placement" . | nindent 6 }}
      {{- if and .Values.chownVolumes (or $cache.enabled $state.enabled) }}
      {{- $owner := $deployment.podSecurityContext | default dict }}
      initContainers:
        - name: chown-volumes
          image: {{ include "lorax.image" . | quote }}
          imagePullPolicy: {{ $deployment.image.pullPolicy }}
          workingDir: /
          command:
            - chown
            - "{{ dig "runAsUser" 1000 $owner | int }}:{{ dig "runAsGroup" 1000 $owner | int }}"
            - /data
            {{- if $state.enabled }}
            - /state
            {{- end }}
          securityContext:
            runAsNonRoot: false
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL], add: [CHOWN]}
          volumeMounts:
            - {name: data, mountPath: /data}
            {{- if $state.enabled }}
            - {name: state, mountPath: /state}
            {{- end }}
      {{- end }}
      containers:
        - name: lorax
          image: {{ include "lorax.image" . | quote }}
          imagePullPolicy: {{ $deployment.image.pullPolicy }}
          command: [lorax-launcher]
          args: {{- include "lorax.args" . | nindent 12 }}
          env: {{- include "lorax.env" . | nindent 12 }}
          ports:
            - {name: http, containerPort: {{ include "lorax.port" . }}}
          {{- $health := dict "path" "/health" "port" "http" }}
          {{- $live := dict "path" "/live" "port" "http" }}
          startupProbe: {{- $deployment.startupProbe | default (dict "httpGet" $health "periodSeconds" 5 "timeoutSeconds" 2 "failureThreshold" 360) | toYaml | nindent 12 }}
          readinessProbe: {{- $deployment.readinessProbe | default (dict "httpGet" $health "periodSeconds" 2 "timeoutSeconds" 2 "failureThreshold" 2) | toYaml | nindent 12 }}
          livenessProbe: {{- $deployment.livenessProbe | default (dict "httpGet" $live "periodSeconds" 10 "timeoutSeconds" 5 "failureThreshold" 6) | toYaml | nindent 12 }}
          {{- with .Values.drain.delaySeconds }}
          lifecycle:
            preStop:
              exec:
                command: [sleep, {{ int . | quote }}]
          {{- end }}
          resources: {{- include "lorax.resources" . | nindent 12 }}
          securityContext: {{- toYaml $deployment.securityContext | nindent 12 }}
          # The launcher's last words show in `kubectl describe pod`.
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: tmp, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}
            {{- if $state.enabled }}
            - {name: state, mountPath: /state}
            {{- end }}
            {{- if .Values.secrets.keysFile.name }}
            # The whole folder, since a file that is mounted by subPath never changes.
            - {name: keys, mountPath: /keys, readOnly: true}
            {{- end }}
            {{- with $deployment.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        - name: data
          {{- if $cache.enabled }}
          persistentVolumeClaim:
            claimName: {{ $cache.existingClaim | default (printf "%s-cache" (include "lorax.name" .)) | quote }}
          {{- else }}
          emptyDir: {}
          {{- end }}
        - name: tmp
          emptyDir: {}
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: {{ quote .Values.sharedMemory }}}
        {{- if $state.enabled }}
        - name: state
          persistentVolumeClaim:
            claimName: {{ $state.existingClaim | default (printf "%s-state" (include "lorax.name" .)) | quote }}
        {{- end }}
        {{- if .Values.secrets.keysFile.name }}
        - name: keys
          secret:
            secretName: {{ quote .Values.secrets.keysFile.name }}
            items: [{key: {{ quote .Values.secrets.keysFile.key }}, path: keys.toml}]
        {{- end }}
        {{- with $deployment.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
