{{- if .Values.podDisruptionBudget.enabled }}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "juggler.name" . }}-rank
  labels: {{- include "juggler.labels" . | nindent 4 }}
spec:
  maxUnavailable: {{ .Values.podDisruptionBudget.maxUnavailable }}
  selector:
    matchLabels: {{- include "juggler.selectorLabels" . | nindent 6 }}
      app.kubernetes.io/component: rank
{{- end }}
