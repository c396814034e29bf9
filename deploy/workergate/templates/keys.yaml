{{- if not .Values.keys.existingSecret }}
{{- $name := include "workergate.secret" . }}
{{- /* lookup finds nothing if the chart is only rendered, as by Argo CD. That needs existingSecret. */}}
{{- $kept := (lookup "v1" "Secret" .Release.Namespace $name).data | default dict }}
{{- $lines := "" }}
{{- range $team, $key := .Values.keys.named }}
{{- $lines = printf "%s%s=%s\n" $lines $team $key }}
{{- end }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
data:
  api-key: {{ get $kept "api-key" | default (randAlphaNum 48 | b64enc) }}
  master-token: {{ get $kept "master-token" | default (randAlphaNum 48 | b64enc) }}
  signing-key: {{ or (get $kept "signing-key") (genPrivateKey "rsa" | b64enc) }}
  named-keys: {{ b64enc $lines | quote }}
{{- else if eq .Values.keys.existingSecret (print .Release.Name "-keys") }}
{{- fail "keys.existingSecret names the chart's own Secret, which Helm would delete; copy it under another name" }}
{{- else if .Values.keys.named }}
{{- fail "with keys.existingSecret, put the named keys into that Secret's named-keys" }}
{{- end }}
