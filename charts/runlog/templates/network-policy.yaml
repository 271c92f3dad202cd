{{- if (.Values.networkPolicy).enabled }}
{{- $policy := .Values.networkPolicy }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "runlog.name" . }}
  labels: {{- include "runlog.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "runlog.selector" . | nindent 6 }}
  policyTypes: [Ingress{{ if $policy.egress }}, Egress{{ end }}]
  ingress:
    - ports: [{port: grpc}]
      from:
        # The workers and `helm test`.
        - podSelector:
            matchLabels: {{- include "runlog.instanceLabels" . | nindent 14 }}
        {{- with $policy.clients }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    {{- /* A rule with an empty `from` would admit everyone. */}}
    {{- with $policy.monitors }}
    - ports: [{port: monitor}]
      from: {{- toYaml . | nindent 8 }}
    {{- end }}
  {{- with $policy.egress }}
  egress: {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}
