{{/* The label of a pod whose server stops writing when the store's format is newer than its own. */}}
{{- define "runlog.formatLabel" -}}
runlog/store-format
{{- end }}

{{/*
Non-empty if no server of this release can be of store format 3 or earlier. Those check the format
only at startup, so they would keep writing alongside a newer server. Their pods have no format
label. Without access to the cluster, `lookup` returns no list, so the result is empty.
*/}}
{{- define "runlog.canRoll" -}}
{{- $label := include "runlog.formatLabel" . -}}
{{- $canRoll := ge (int .Values.foundationdb.runningFormat) 4 -}}
{{- if not $canRoll -}}
  {{- $pods := lookup "v1" "Pod" .Release.Namespace "" -}}
  {{- $deployment := lookup "apps/v1" "Deployment" .Release.Namespace (include "runlog.name" .) -}}
  {{- $selector := include "runlog.selector" . | fromYaml -}}
  {{- $canRoll = hasKey $pods "items" -}}
  {{- range append ($pods.items | default list) (dig "spec" "template" dict $deployment) -}}
    {{- $labels := dig "metadata" "labels" dict . -}}
    {{- $isServer := true -}}
    {{- range $key, $value := $selector -}}
      {{- $isServer = and $isServer (eq (get $labels $key) $value) -}}
    {{- end -}}
    {{- $hasEnded := has (dig "status" "phase" "" .) (list "Succeeded" "Failed") -}}
    {{- if and $isServer (not $hasEnded) (not (hasKey $labels $label)) -}}
      {{- $canRoll = false -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
{{- if $canRoll }}true{{ end -}}
{{- end }}
