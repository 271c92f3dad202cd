{{- define "runlog.fdbMetadata" -}}
name: {{ include "runlog.name" . }}-fdb
labels: {{- include "runlog.labels" . | nindent 2 }}
# Deleting the cluster would delete its volumes.
annotations:
  helm.sh/resource-policy: keep
{{- end }}

{{- if .Values.foundationdb.cluster.create }}
{{- $name := printf "%s-fdb" (include "runlog.name" .) }}
{{- $pod := dict "serviceAccountName" $name }}
{{- $spec := dict "processes" (dict "general" (dict "podTemplate" (dict "spec" $pod))) }}
{{- include "runlog.overlay" (list $spec .Values.foundationdb.cluster.spec) }}
{{- /* The CRD schema requires this list. The operator completes the container's fields. */}}
{{- $_ := set $pod "containers" ($pod.containers | default (list (dict "name" "foundationdb"))) }}
apiVersion: apps.foundationdb.org/v1beta2
kind: FoundationDBCluster
metadata: {{- include "runlog.fdbMetadata" . | nindent 2 }}
spec: {{- toYaml $spec | nindent 2 }}
---
# FoundationDB's pods report their status to the operator by updating their own annotations.
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "runlog.fdbMetadata" . | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- include "runlog.fdbMetadata" . | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [get, list, watch, patch, update]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{- include "runlog.fdbMetadata" . | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ .Release.Namespace | quote }}}
{{- end }}
