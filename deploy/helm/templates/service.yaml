apiVersion: v1
kind: Service
metadata:
  name: {{ include "juggler.name" . }}
  labels: {{- include "juggler.labels" . | nindent 4 }}
spec:
  selector: {{- include "juggler.selectorLabels" . | nindent 4 }}
    app.kubernetes.io/component: rank
  ports:
    - { name: http, port: {{ .Values.service.port }}, targetPort: http }
