{{- $name := include "juggler.name" . }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}
  labels: {{- include "juggler.labels" . | nindent 4 }}
data: {{- include "juggler.variables" .Values.settings | trim | default "{}" | nindent 2 }}
{{- with .Values.secrets }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  labels: {{- include "juggler.labels" $ | nindent 4 }}
stringData: {{- include "juggler.variables" . | trim | nindent 2 }}
{{- end }}
{{- with .Values.definitionText }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-def
  labels: {{- include "juggler.labels" $ | nindent 4 }}
data:
  definition.toml: {{ toJson . }}
{{- end }}
{{- if .Values.serviceAccount.create }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "juggler.serviceAccountName" . }}
  labels: {{- include "juggler.labels" . | nindent 4 }}
  annotations: {{- toYaml .Values.serviceAccount.annotations | nindent 4 }}
{{- end }}
