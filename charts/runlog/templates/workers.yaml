{{- range $name, $worker := .Values.workers }}
{{- $context := dict "root" $ "name" $name }}
{{- $resourceName := include "runlog.workerName" $context }}
{{- $pod := include "runlog.workerPod" $context | fromYaml }}
{{- include "runlog.overlay" (list $pod ($worker.pod | default dict)) }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $resourceName }}
  labels: {{- include "runlog.labels" $ | nindent 4 }}
spec:
  replicas: {{ int (dig "replicas" 1 $worker) }}
  selector:
    matchLabels: {{- include "runlog.workerSelector" $context | nindent 6 }}
  template: {{- toYaml $pod | nindent 4 }}
{{- if not $worker.existingSecret }}
---
{{ include "runlog.keySecret" (dict "root" $ "name" $resourceName "key" "key") }}
{{- end }}
{{- end }}
