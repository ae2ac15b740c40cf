{{- $name := include "juggler.name" . }}
{{- range $role := list "rank" "learn" }}
{{- $values := get $.Values $role }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}-{{ $role }}
  labels: {{- include "juggler.labels" $ | nindent 4 }}
    app.kubernetes.io/component: {{ $role }}
spec:
  replicas: {{ $values.replicas }}
  strategy:
    rollingUpdate: { maxSurge: 1, maxUnavailable: 0 }
  selector:
    matchLabels: {{- include "juggler.selectorLabels" $ | nindent 6 }}
      app.kubernetes.io/component: {{ $role }}
  template:
    metadata:
      labels: {{- include "juggler.labels" $ | nindent 8 }}
        app.kubernetes.io/component: {{ $role }}
      annotations:
        checksum/configuration: {{ include (print $.Template.BasePath "/configuration.yaml") $ | sha256sum }}
        {{- with $values.podAnnotations }}{{ toYaml . | nindent 8 }}{{ end }}
    spec:
      serviceAccountName: {{ include "juggler.serviceAccountName" $ }}
      automountServiceAccountToken: false
      enableServiceLinks: false # a Service named juggler would add variables that start with JUGGLER_
      terminationGracePeriodSeconds: 20
      securityContext: {{- toYaml $.Values.podSecurityContext | nindent 8 }}
      imagePullSecrets: {{- toYaml $.Values.imagePullSecrets | nindent 8 }}
      nodeSelector: {{- toYaml $values.nodeSelector | nindent 8 }}
      tolerations: {{- toYaml $values.tolerations | nindent 8 }}
      affinity: {{- toYaml $values.affinity | nindent 8 }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "juggler.selectorLabels" $ | nindent 14 }}
              app.kubernetes.io/component: {{ $role }}
      initContainers:
        # The writable cache volume hides the kernels that were compiled into the image.
        - name: copy-kernels
          {{- include "juggler.containerDefaults" $ | nindent 10 }}
          command: [cp, -R, /var/cache/juggler/., /cache]
          resources: {{- toYaml $values.resources | nindent 12 }}
          volumeMounts:
            - { name: cache, mountPath: /cache }
      containers:
        - name: worker
          {{- include "juggler.containerDefaults" $ | nindent 10 }}
          args:
            - worker
            - {{ empty $.Values.definitionText | ternary $.Values.definition "/etc/juggler/definition.toml" | quote }}
            - --role
            - {{ $role }}
          envFrom:
            - configMapRef: { name: {{ $name }} }
            {{- if $.Values.secrets }}
            - secretRef: { name: {{ $name }} }
            {{- end }}
            {{- with $.Values.existingSecret }}
            - secretRef: { name: {{ quote . }} }
            {{- end }}
          env:
            - { name: JUGGLER_HTTP, value: "0.0.0.0:6066" }
            {{- with $.Values.extraEnv }}{{ toYaml . | nindent 12 }}{{ end }}
          ports:
            - { name: http, containerPort: 6066 }
          startupProbe: # on another CPU than the image's, a worker compiles its kernels before it listens
            httpGet: { path: /health, port: http }
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 150
          livenessProbe:
            httpGet: { path: /health, port: http }
            periodSeconds: 10
            timeoutSeconds: 5
          readinessProbe:
            httpGet: { path: /ready, port: http }
            periodSeconds: 5
            timeoutSeconds: 5
          resources: {{- toYaml $values.resources | nindent 12 }}
          volumeMounts:
            - { name: cache, mountPath: /var/cache/juggler }
            - { name: state, mountPath: /var/lib/juggler }
            - { name: tmp, mountPath: /tmp }
            {{- if $.Values.definitionText }}
            - { name: definition, mountPath: /etc/juggler, readOnly: true }
            {{- end }}
            {{- with $.Values.extraVolumeMounts }}{{ toYaml . | nindent 12 }}{{ end }}
      volumes:
        - { name: cache, emptyDir: {} }
        - { name: state, emptyDir: {} }
        - { name: tmp, emptyDir: {} }
        {{- if $.Values.definitionText }}
        - { name: definition, configMap: { name: {{ $name }}-def } }
        {{- end }}
        {{- with $.Values.extraVolumes }}{{ toYaml . | nindent 8 }}{{ end }}
{{- end }}
