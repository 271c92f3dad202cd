{{/* The resource name, truncated to allow for the suffixes that the chart and FoundationDB's operator add. */}}
{{- define "runlog.name" -}}
{{- $name := ternary .Release.Name (printf "%s-runlog" .Release.Name) (contains "runlog" .Release.Name) -}}
{{- if gt (len $name) 32 -}}
{{- printf "%s-%s" (trunc 25 $name | trimSuffix "-") (sha256sum $name | trunc 6) -}}
{{- else -}}
{{- $name -}}
{{- end -}}
{{- end }}

{{- define "runlog.instanceLabels" -}}
app.kubernetes.io/name: runlog
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "runlog.selector" -}}
{{ include "runlog.instanceLabels" . }}
app.kubernetes.io/component: server
{{- end }}

{{- define "runlog.labels" -}}
{{ include "runlog.instanceLabels" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
helm.sh/chart: {{ printf "%s-%s" .Chart.Name .Chart.Version | replace "+" "_" }}
{{- end }}

{{- define "runlog.authSecret" -}}
{{ .Values.auth.existingSecret | default (printf "%s-auth" (include "runlog.name" .)) }}
{{- end }}

{{- define "runlog.adminKey" -}}
secretKeyRef:
  name: {{ include "runlog.authSecret" . | quote }}
  key: {{ .Values.auth.key | quote }}
{{- end }}

{{/* The Secret `name`, with a generated API key in the entry `key`. An upgrade keeps the key. */}}
{{- define "runlog.keySecret" -}}
{{- $existingSecret := lookup "v1" "Secret" .root.Release.Namespace .name -}}
{{- $generatedKey := printf "rlk_%s" (randAlphaNum 43) | b64enc -}}
apiVersion: v1
kind: Secret
metadata:
  name: {{ .name }}
  labels: {{- include "runlog.labels" .root | nindent 4 }}
type: Opaque
data:
  {{ .key | quote }}: {{ dig "data" .key $generatedKey $existingSecret | quote }}
{{- end }}

{{/* Non-empty if clients must trust the CA certificate in the servers' TLS Secret. */}}
{{- define "runlog.hasCaCert" -}}
{{ if and .Values.tls.existingSecret .Values.tls.caKey }}true{{ end }}
{{- end }}

{{/* The variables with which a pod connects to the Service. */}}
{{- define "runlog.clientEnv" -}}
{{- $tls := .Values.tls -}}
{{- $host := $tls.serverName | default (printf "%s.%s.svc" (include "runlog.name" .) .Release.Namespace) -}}
- name: RUNLOG_SERVER
  value: {{ printf "%s://%s:%d" (ternary "http" "https" (empty $tls.existingSecret)) $host (int .Values.service.port) }}
{{- if include "runlog.hasCaCert" . }}
- {name: RUNLOG_CA_CERT, value: /var/run/runlog/tls/ca.crt}
{{- end }}
{{- end }}

{{/* A client's volume, which omits the servers' private key. */}}
{{- define "runlog.caCertVolume" -}}
{{- if include "runlog.hasCaCert" . -}}
- name: tls
  secret:
    secretName: {{ quote .Values.tls.existingSecret }}
    items: [{key: {{ quote .Values.tls.caKey }}, path: ca.crt}]
{{- end -}}
{{- end }}

{{/* Fields common to the containers of runlog's image. */}}
{{- define "runlog.container" -}}
image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{ include "runlog.containerSecurity" . }}
{{- end }}

{{- define "runlog.containerSecurity" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]
{{- end }}

{{/* Fields common to all pods. */}}
{{- define "runlog.podSpec" -}}
automountServiceAccountToken: false
# Service link variables would be named RUNLOG_*, and could collide with the server's settings.
enableServiceLinks: false
{{- with .Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ . | quote }}
  {{- end }}
{{- end }}
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile:
    type: RuntimeDefault
{{- end }}

{{/* Merges the second map into the first, in place. Maps are merged, lists are appended, and null removes a key. */}}
{{- define "runlog.overlay" -}}
{{- $base := index . 0 -}}
{{- range $key, $value := index . 1 -}}
  {{- $baseValue := get $base $key -}}
  {{- if kindIs "invalid" $value -}}
    {{- $_ := unset $base $key -}}
  {{- else if and (kindIs "map" $baseValue) (kindIs "map" $value) -}}
    {{- include "runlog.overlay" (list $baseValue $value) -}}
  {{- else if and (kindIs "slice" $baseValue) (kindIs "slice" $value) -}}
    {{- $_ := set $base $key (concat $baseValue $value) -}}
  {{- else -}}
    {{- $_ := set $base $key $value -}}
  {{- end -}}
{{- end -}}
{{- end }}

{{/* Validation for which values.schema.json cannot give a clear error message. */}}
{{- define "runlog.validateValues" -}}
{{- $fdb := .Values.foundationdb -}}
{{- $sourceCount := len (compact (list $fdb.clusterFile.configMap $fdb.clusterFile.secret $fdb.cluster.create)) -}}
{{- if eq .Values.store "embedded" -}}
  {{- if or (gt (int .Values.replicas) 1) .Values.autoscaling.enabled -}}
    {{- fail "the embedded store supports only one replica: for more replicas or autoscaling, set store=foundationdb" -}}
  {{- else if $sourceCount -}}
    {{- fail "a FoundationDB cluster is configured, but store is embedded: set store=foundationdb" -}}
  {{- end -}}
{{- else if ne $sourceCount 1 -}}
  {{- fail "store=foundationdb needs exactly one of foundationdb.clusterFile.configMap, foundationdb.clusterFile.secret and foundationdb.cluster.create" -}}
{{- end -}}
{{- if gt (int .Values.autoscaling.minReplicas) (int .Values.autoscaling.maxReplicas) -}}
  {{- fail "autoscaling.minReplicas is greater than autoscaling.maxReplicas" -}}
{{- end -}}
{{- if hasKey .Values.config "tls" -}}
  {{- fail "config.tls is reserved by the chart: set tls.existingSecret" -}}
{{- end -}}
{{- if hasKey (dig "keys" nil (.Values.config.auth | default dict) | default dict) "admin" -}}
  {{- fail "config.auth.keys.admin is reserved by the chart: choose another name, or set auth.existingSecret" -}}
{{- end -}}
{{- range $name, $_ := .Values.workers -}}
  {{- if hasKey (dig "keys" nil ($.Values.config.auth | default dict) | default dict) (print "worker-" $name) -}}
    {{- fail (printf "config.auth.keys.worker-%s is reserved by the chart for workers.%s" $name $name) -}}
  {{- end -}}
{{- end -}}
{{- if and (.Values.ingress).enabled (not (.Values.ingress).host) -}}
  {{- fail "ingress.enabled needs ingress.host" -}}
{{- end -}}
{{- if (.Values.networkPolicy).enabled -}}
  {{- if and (.Values.ingress).enabled (not .Values.networkPolicy.clients) -}}
    {{- fail "the NetworkPolicy would block the ingress controller: add its pods to networkPolicy.clients" -}}
  {{- else if and .Values.serviceMonitor.enabled (not .Values.networkPolicy.monitors) -}}
    {{- fail "the NetworkPolicy would block Prometheus: add its pods to networkPolicy.monitors" -}}
  {{- end -}}
{{- end -}}
{{- range $name, $_ := .Values.files -}}
  {{- if or (eq $name "runlog.yaml") (hasPrefix "helm-test" $name) -}}
    {{- fail (printf "files: the name %s is reserved by the chart; runlog.yaml is generated from `config`" $name) -}}
  {{- end -}}
{{- end -}}
{{- end }}
