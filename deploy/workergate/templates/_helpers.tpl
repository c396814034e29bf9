{{/* For (list $ COMPONENT) */}}
{{- define "workergate.labels" -}}
app.kubernetes.io/name: workergate
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "workergate.secret" -}}
{{ .Values.keys.existingSecret | default (print .Release.Name "-keys") }}
{{- end }}

{{/* Each model with the defaults filled in, as JSON. */}}
{{- define "workergate.models" -}}
{{- $models := dict }}
{{- range $name, $given := .Values.models }}
{{- $model := mergeOverwrite (deepCopy $.Values.defaults) (deepCopy $given) }}
{{- $_ := set $model "backend" ($model.backend | trim | lower) }}
{{- $_ := set $model "servedName" ($model.model | trim | default $name) }}
{{- $_ := set $models $name $model }}
{{- end }}
{{- toJson $models }}
{{- end }}

{{/* For (list OURS THEIRS), the entries of a container's `env`. */}}
{{- define "workergate.env" -}}
{{- range $name, $_ := last . }}
{{- if or (hasKey (first $) $name) (has $name (list "MASTER_TOKEN" "ROUTER_API_KEY" "PUBLIC_IPADDR" "CONTAINER_ID" "REDIS_URL")) }}
{{- fail (printf "env cannot set %s, because the chart does; values.yaml lists what you can set" $name) }}
{{- end }}
{{- end }}
{{- range $name, $value := mergeOverwrite (deepCopy (last .)) (first .) }}
{{- /* Doubled, because Kubernetes would expand $(NAME). */}}
- name: {{ $name | quote }}
  value: {{ kindIs "string" $value | ternary $value (toJson $value) | replace "$" "$$" | quote }}
{{- end }}
{{- end }}

{{/* What all containers but the engine's have in common. */}}
{{- define "workergate.confined" -}}
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  readOnlyRootFilesystem: true
  allowPrivilegeEscalation: false
  capabilities: {drop: [ALL]}
  seccompProfile: {type: RuntimeDefault}
resources: {{ toJson .Values.resources }}
{{- end }}

{{- define "workergate.pod" -}}
automountServiceAccountToken: false
enableServiceLinks: false
imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
terminationGracePeriodSeconds: {{ add .Values.drainSeconds 20 }}
{{- end }}

{{/* For (list PORT PATH). It takes a minute without an answer to restart a container. */}}
{{- define "workergate.liveness" -}}
livenessProbe: {httpGet: {port: {{ first . }}, path: {{ last . }}}, timeoutSeconds: 5, failureThreshold: 6}
{{- end }}
