{{/* The settings that the chart adds to the user's runlog.yaml. */}}
{{- define "runlog.chartConfig" -}}
auth:
  keys:
    admin:
      key_env: RUNLOG_ADMIN_KEY
      tenant: "*"
      scopes: [run, read, approve, work, define, admin, delegate]
    {{- range $name, $worker := .Values.workers }}
    worker-{{ $name }}:
      key_env: {{ include "runlog.workerKeyVariable" (dict "root" $ "name" $name) }}
      tenant: {{ $worker.tenant | default "default" | quote }}
      scopes: {{ $worker.scopes | default (list "work" "define") | toJson }}
    {{- end }}
providers:
  helm-test: {api: scripted, script: helm-test-replies.yaml, tenants: [helm-test]}
{{- if .Values.tls.existingSecret }}
tls: {cert: /var/run/runlog/tls/tls.crt, key: /var/run/runlog/tls/tls.key}
{{- end }}
{{- end }}

{{/* The configuration directory, as ConfigMap data. */}}
{{- define "runlog.files" -}}
{{- $config := deepCopy .Values.config -}}
{{- include "runlog.overlay" (list $config (include "runlog.chartConfig" . | fromYaml)) -}}
{{- $chartFiles := dict
  "runlog.yaml" (printf "%s\n" (toYaml $config))
  "helm-test-agent.yaml" "{name: helm-test, model: helm-test/echo}\n"
  "helm-test-replies.yaml" "replies: [{text: 'runlog answers: {{last}}'}]\n" -}}
{{- merge $chartFiles .Values.files | toJson -}}
{{- end }}
