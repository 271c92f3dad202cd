{{- if .Values.serviceMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "runlog.name" . }}
  labels: {{- include "runlog.labels" . | nindent 4 }}
    {{- with .Values.serviceMonitor.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  selector:
    matchLabels:
      {{- include "runlog.instanceLabels" . | nindent 6 }}
      app.kubernetes.io/component: monitor
  endpoints:
    - {port: monitor, path: /metrics, interval: {{ .Values.serviceMonitor.interval }}}
{{- end }}
