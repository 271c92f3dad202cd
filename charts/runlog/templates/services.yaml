{{- $annotations := dict }}
{{- if (.Values.ingress).enabled }}
{{- /* Traefik takes the backend protocol from the Service. HTTP/2 carries both gRPC and the HTTP API. */}}
{{- $_ := set $annotations "traefik.ingress.kubernetes.io/service.serversscheme" (ternary "h2c" "https" (empty .Values.tls.existingSecret)) }}
{{- end }}
apiVersion: v1
kind: Service
metadata:
  name: {{ include "runlog.name" . }}
  labels: {{- include "runlog.labels" . | nindent 4 }}
  {{- with mergeOverwrite $annotations .Values.service.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "runlog.selector" . | nindent 4 }}
  ports:
    - name: {{ ternary "grpc" "tls" (empty .Values.tls.existingSecret) }}
      port: {{ int .Values.service.port }}
      targetPort: grpc
---
# Metrics are unauthenticated, so they use a headless Service, which a load balancer cannot expose.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "runlog.name" . }}-monitor
  labels: {{- include "runlog.labels" . | nindent 4 }}
    app.kubernetes.io/component: monitor
spec:
  clusterIP: None
  # Keep scraping a server that is unready because its store is unavailable.
  publishNotReadyAddresses: true
  selector: {{- include "runlog.selector" . | nindent 4 }}
  ports:
    - {name: monitor, port: 7471, targetPort: monitor}
