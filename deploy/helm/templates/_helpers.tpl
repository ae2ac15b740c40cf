{{- define "juggler.name" -}}
{{ ternary .Release.Name (printf "%s-juggler" .Release.Name) (contains "juggler" .Release.Name) | trunc 54 | trimSuffix "-" }}
{{- end }}

{{- define "juggler.selectorLabels" -}}
app.kubernetes.io/name: juggler
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "juggler.labels" -}}
{{ include "juggler.selectorLabels" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "juggler.serviceAccountName" -}}
{{ .Values.serviceAccount.name | default (ternary (include "juggler.name" .) "default" .Values.serviceAccount.create) }}
{{- end }}

{{/* A map of settings as variables. toJson prints 5000000 as that, where toString gives 5e+06. */}}
{{- define "juggler.variables" -}}
{{- range $name, $value := . }}
JUGGLER_{{ upper $name }}: {{ ternary $value (toJson $value) (kindIs "string" $value) | quote }}
{{- end }}
{{- end }}

{{- define "juggler.containerDefaults" -}}
image: "{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
imagePullPolicy: {{ .Values.image.pullPolicy }}
securityContext:
  readOnlyRootFilesystem: true
  allowPrivilegeEscalation: false
  capabilities: { drop: [ALL] }
{{- end }}
