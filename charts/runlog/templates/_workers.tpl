{{/* The templates in this file take a dict with `root`, and the `name` of an entry of `workers`. */}}

{{- define "runlog.workerName" -}}
{{ include "runlog.name" .root }}-worker-{{ .name }}
{{- end }}

{{- define "runlog.workerSelector" -}}
{{ include "runlog.instanceLabels" .root }}
app.kubernetes.io/component: worker-{{ .name }}
{{- end }}

{{/* The variable in which the servers receive the worker's key. */}}
{{- define "runlog.workerKeyVariable" -}}
RUNLOG_WORKER_KEY_{{ .name | upper | replace "-" "_" }}
{{- end }}

{{- define "runlog.workerKey" -}}
secretKeyRef:
  name: {{ (get .root.Values.workers .name).existingSecret | default (include "runlog.workerName" .) | quote }}
  key: key
{{- end }}

{{- define "runlog.workerContainer" -}}
{{- $worker := get .root.Values.workers .name -}}
name: worker
image: {{ quote $worker.image }}
{{ include "runlog.containerSecurity" . }}
env:
  {{- include "runlog.clientEnv" .root | nindent 2 }}
  - name: RUNLOG_TOKEN
    valueFrom: {{- include "runlog.workerKey" . | nindent 6 }}
volumeMounts:
  - {name: tmp, mountPath: /tmp}
  {{- if include "runlog.hasCaCert" .root }}
  - {name: tls, mountPath: /var/run/runlog/tls, readOnly: true}
  {{- end }}
{{- end }}

{{- define "runlog.workerPod" -}}
{{- $worker := get .root.Values.workers .name -}}
{{- $container := include "runlog.workerContainer" . | fromYaml -}}
{{- include "runlog.overlay" (list $container (pick $worker "command" "args" "env" "envFrom" "resources")) -}}
{{- include "runlog.overlay" (list $container ($worker.container | default dict)) -}}
metadata:
  labels: {{- include "runlog.workerSelector" . | nindent 4 }}
spec:
  {{- include "runlog.podSpec" .root | nindent 2 }}
  terminationGracePeriodSeconds: {{ add (int (dig "drainSeconds" 25 $worker)) 5 }}
  containers: [{{ toJson $container }}]
  volumes:
    - {name: tmp, emptyDir: {}}
    {{- include "runlog.caCertVolume" .root | nindent 4 }}
{{- end }}
