{{- if and (eq .Values.store "foundationdb") .Values.disruptionBudget.enabled }}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "runlog.name" . }}
  labels: {{- include "runlog.labels" . | nindent 4 }}
spec:
  maxUnavailable: {{ .Values.disruptionBudget.maxUnavailable }}
  # Every pod is unready while the store is unavailable, which must not block a node drain.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "runlog.selector" . | nindent 6 }}
{{- end }}
