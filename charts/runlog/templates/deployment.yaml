{{- include "runlog.validateValues" . -}}
{{- $pod := include "runlog.pod" . | fromYaml -}}
{{- include "runlog.overlay" (list $pod .Values.pod) -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "runlog.name" . }}
  labels: {{- include "runlog.labels" . | nindent 4 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ int .Values.replicas }}
  {{- end }}
  strategy:
    {{- if eq .Values.store "embedded" }}
    # Only one process at a time can lock the data directory.
    type: Recreate
    {{- else if not (include "runlog.canRoll" .) }}
    # Servers of store format 3 may be running, and must stop before a newer one writes.
    type: Recreate
    {{- else }}
    type: RollingUpdate
    rollingUpdate: {maxUnavailable: 0, maxSurge: 25%}
    {{- end }}
  selector:
    matchLabels: {{- include "runlog.selector" . | nindent 6 }}
  template: {{- toYaml $pod | nindent 4 }}
