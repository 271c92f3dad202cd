{{- $name := include "runlog.name" . }}
apiVersion: v1
kind: Pod
metadata:
  name: {{ $name }}-test
  labels:
    {{- include "runlog.labels" . | nindent 4 }}
    app.kubernetes.io/component: test
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation
spec:
  {{- include "runlog.podSpec" . | nindent 2 }}
  restartPolicy: Never
  activeDeadlineSeconds: 180
  containers:
    - name: run
      {{- include "runlog.container" . | nindent 6 }}
      # The command exits 0 only if the run succeeds, which requires the store and the built-in worker.
      args: [run, /etc/runlog/helm-test-agent.yaml, ping, --tenant, helm-test, --deadline, 60s]
      env:
        {{- include "runlog.clientEnv" . | nindent 8 }}
        - name: RUNLOG_TOKEN
          valueFrom: {{- include "runlog.adminKey" . | nindent 12 }}
      resources:
        requests: {cpu: 10m, memory: 64Mi}
      volumeMounts:
        - {name: config, mountPath: /etc/runlog, readOnly: true}
        {{- if include "runlog.hasCaCert" . }}
        - {name: tls, mountPath: /var/run/runlog/tls, readOnly: true}
        {{- end }}
  volumes:
    - {name: config, configMap: {name: {{ $name }}}}
    {{- include "runlog.caCertVolume" . | nindent 4 }}
