{{- define "runlog.server" -}}
name: runlog
{{ include "runlog.container" . }}
args: [serve]
# The store and the configuration file are set by variables, so `kubectl exec ... -- runlog` uses them too.
env:
  - {name: RUNLOG_CONFIG, value: /etc/runlog/runlog.yaml}
  {{- if eq .Values.store "embedded" }}
  - {name: RUNLOG_DATA, value: /var/lib/runlog/data}
  {{- else }}
  - {name: RUNLOG_FDB, value: /var/lib/runlog/fdb.cluster}
  - {name: RUNLOG_FDB_PREFIX, value: {{ .Values.foundationdb.prefix | quote }}}
  {{- end }}
  - {name: RUNLOG_LISTEN, value: "0.0.0.0:7470"}
  - {name: RUNLOG_MONITOR_LISTEN, value: "0.0.0.0:7471"}
  - {name: RUNLOG_GRACE, value: "{{ int .Values.drainSeconds }}s"}
  - {name: RUNLOG_LOG, value: {{ .Values.log.filter | quote }}}
  - {name: RUNLOG_LOG_FORMAT, value: {{ .Values.log.format }}}
  - name: RUNLOG_ADMIN_KEY
    valueFrom: {{- include "runlog.adminKey" . | nindent 6 }}
  {{- range $name, $_ := .Values.workers }}
  {{- $context := dict "root" $ "name" $name }}
  - name: {{ include "runlog.workerKeyVariable" $context }}
    valueFrom: {{- include "runlog.workerKey" $context | nindent 6 }}
  {{- end }}
  - {name: TMPDIR, value: /tmp}
ports:
  - {name: grpc, containerPort: 7470}
  - {name: monitor, containerPort: 7471}
# Only readiness depends on the store, because restarting the pod does not fix a store outage.
startupProbe:
  grpc: {port: 7471, service: liveness}
  periodSeconds: 2
  timeoutSeconds: 2
  failureThreshold: 150
livenessProbe:
  grpc: {port: 7471, service: liveness}
  periodSeconds: 10
  timeoutSeconds: 5
  failureThreshold: 6
readinessProbe:
  grpc: {port: 7471, service: runlog.v1.Engine}
  periodSeconds: 5
  timeoutSeconds: 3
  failureThreshold: 2
{{- if eq .Values.store "foundationdb" }}
# The Service must stop routing clients to this pod before the drain rejects them.
lifecycle:
  preStop:
    exec:
      command: [sleep, "5"]
{{- end }}
resources: {{ toJson .Values.resources }}
volumeMounts:
  - {name: config, mountPath: /etc/runlog, readOnly: true}
  - {name: store, mountPath: /var/lib/runlog}
  - {name: tmp, mountPath: /tmp}
  {{- if .Values.tls.existingSecret }}
  - {name: tls, mountPath: /var/run/runlog/tls, readOnly: true}
  {{- end }}
{{- end }}

{{- define "runlog.pod" -}}
{{- $name := include "runlog.name" . -}}
{{- $fdb := .Values.foundationdb -}}
{{- $server := include "runlog.server" . | fromYaml -}}
{{- $_ := set $server "envFrom" .Values.envFrom -}}
{{- include "runlog.overlay" (list $server (dict "env" .Values.env)) -}}
{{- include "runlog.overlay" (list $server .Values.container) -}}
metadata:
  labels:
    {{- include "runlog.selector" . | nindent 4 }}
    {{ include "runlog.formatLabel" . }}: "4"
  annotations:
    # The server reads its files only at startup, so a change to them must restart the pods.
    checksum/config: {{ include "runlog.files" . | sha256sum | quote }}
spec:
  {{- include "runlog.podSpec" . | nindent 2 }}
  # The drain, plus the preStop delay and the time to send the last responses and spans.
  terminationGracePeriodSeconds: {{ add (int .Values.drainSeconds) 15 }}
  containers: [{{ toJson $server }}]
  {{- if eq .Values.store "foundationdb" }}
  # The client rewrites its cluster file when the coordinators change, so it needs a writable copy.
  initContainers:
    - name: cluster-file
      {{- include "runlog.container" . | nindent 6 }}
      command:
        - sh
        - -c
        # The operator leaves the file empty until the cluster exists.
        - until [ -s "$1" ]; do echo "waiting for the cluster file"; sleep 2; done; cat "$1" >"$2"
        - sh
        - /var/run/runlog/cluster-file/fdb.cluster
        - /var/lib/runlog/fdb.cluster
      resources: {{ toJson .Values.resources }}
      volumeMounts:
        - {name: cluster-file, mountPath: /var/run/runlog/cluster-file, readOnly: true}
        - {name: store, mountPath: /var/lib/runlog}
  topologySpreadConstraints:
    - maxSkew: 1
      topologyKey: kubernetes.io/hostname
      whenUnsatisfiable: ScheduleAnyway
      labelSelector:
        matchLabels: {{- include "runlog.selector" . | nindent 10 }}
  {{- end }}
  volumes:
    - {name: config, configMap: {name: {{ $name }}, defaultMode: 0555}}
    - {name: tmp, emptyDir: {}}
    {{- with .Values.tls.existingSecret }}
    - {name: tls, secret: {secretName: {{ quote . }}, defaultMode: 0440}}
    {{- end }}
    {{- if eq .Values.store "embedded" }}
    - name: store
      persistentVolumeClaim:
        claimName: {{ .Values.embedded.existingClaim | default $name | quote }}
    {{- else }}
    - {name: store, emptyDir: {}}
    - name: cluster-file
      {{- if $fdb.clusterFile.secret }}
      secret:
        secretName: {{ $fdb.clusterFile.secret | quote }}
      {{- else }}
      configMap:
        name: {{ $fdb.clusterFile.configMap | default (printf "%s-fdb-config" $name) | quote }}
      {{- end }}
        items:
          - key: {{ ternary "cluster-file" $fdb.clusterFile.key $fdb.cluster.create | quote }}
            path: fdb.cluster
    {{- end }}
{{- end }}
