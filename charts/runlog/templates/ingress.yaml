{{/* Some controllers select the backend protocol for each Ingress, so gRPC has its own. */}}
{{- define "runlog.ingress" -}}
{{- $ingress := .root.Values.ingress -}}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: {{ include "runlog.name" .root }}{{ .suffix }}
  labels: {{- include "runlog.labels" .root | nindent 4 }}
  annotations: {{- toYaml .annotations | nindent 4 }}
spec:
  {{- with $ingress.className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  tls:
    - hosts: [{{ quote $ingress.host }}]
      {{- with $ingress.existingSecret }}
      secretName: {{ quote . }}
      {{- end }}
  rules:
    - host: {{ quote $ingress.host }}
      http:
        paths:
          {{- range .paths }}
          - path: {{ . }}
            pathType: {{ $.pathType }}
            backend:
              service:
                name: {{ include "runlog.name" $.root }}
                port: {number: {{ int $.root.Values.service.port }}}
          {{- end }}
{{- end }}

{{/* Streams last as long as their runs, and an import has no size limit. */}}
{{- define "runlog.streamingAnnotations" -}}
traefik.ingress.kubernetes.io/router.tls: "true"
nginx.ingress.kubernetes.io/proxy-buffering: "off"
nginx.ingress.kubernetes.io/proxy-request-buffering: "off"
nginx.ingress.kubernetes.io/proxy-body-size: "0"
nginx.ingress.kubernetes.io/proxy-read-timeout: "3600"
nginx.ingress.kubernetes.io/proxy-send-timeout: "3600"
{{- end }}

{{- if (.Values.ingress).enabled }}
{{- $protocolKey := "nginx.ingress.kubernetes.io/backend-protocol" }}
{{- $protocolSuffix := ternary "" "S" (empty .Values.tls.existingSecret) }}
{{- $http := set (include "runlog.streamingAnnotations" . | fromYaml) $protocolKey (print "HTTP" $protocolSuffix) }}
{{- $http = mergeOverwrite $http (.Values.ingress.annotations | default dict) }}
{{- $grpc := set (deepCopy $http) $protocolKey (print "GRPC" $protocolSuffix) }}
{{- $grpc = mergeOverwrite $grpc (.Values.ingress.grpcAnnotations | default dict) }}
{{- $grpcPaths := list "/runlog.v1.Engine/" "/grpc.health.v1.Health/" "/grpc.reflection.v1.ServerReflection/" "/grpc.reflection.v1alpha.ServerReflection/" }}
{{ include "runlog.ingress" (dict "root" . "suffix" "" "annotations" $http "paths" (list "/") "pathType" "Prefix") }}
---
# ingress-nginx may reject a dot in a path of the type Prefix.
{{ include "runlog.ingress" (dict "root" . "suffix" "-grpc" "annotations" $grpc "paths" $grpcPaths "pathType" "ImplementationSpecific") }}
{{- end }}
