{{- if not .Values.auth.existingSecret }}
{{ include "runlog.keySecret" (dict "root" . "name" (include "runlog.authSecret" .) "key" .Values.auth.key) }}
{{- end }}
