apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "runlog.name" . }}
  labels: {{- include "runlog.labels" . | nindent 4 }}
data: {{- include "runlog.files" . | fromJson | toYaml | nindent 2 }}
