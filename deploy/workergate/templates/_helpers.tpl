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
{{- /* Half of one volume and half of another would be neither. */}}
{{- range $key, $whole := pick $given "workspace" "nodeSelector" }}{{ $_ := set $model $key $whole }}{{ end }}
{{- $isNull := and (hasKey $given "backend") (kindIs "invalid" $given.backend) }}
{{- $_ := set $model "backend" ($isNull | ternary "null" $model.backend | trim | lower) }}
{{- $_ := set $model "servedName" ($model.model | trim | default $name) }}
{{- $_ := set $models $name $model }}
{{- end }}
{{- toJson $models }}
{{- end }}

{{/* Labels as JSON. Kubernetes wants text where YAML sees `true` or 8. */}}
{{- define "workergate.texts" -}}
{{- $texts := dict }}
{{- range $name, $value := . }}
{{- $_ := set $texts $name (kindIs "string" $value | ternary $value (toJson $value)) }}
{{- end }}
{{- toJson $texts }}
{{- end }}

{{/* For (list OURS THEIRS), the entries of a container's `env`. */}}
{{- define "workergate.env" -}}
{{- range $name, $_ := last . }}
{{- if or (hasKey (first $) $name) (has $name (list "MASTER_TOKEN" "ROUTER_API_KEY" "PUBLIC_IPADDR" "CONTAINER_ID" "REDIS_URL")) }}
{{- fail (printf "env cannot set %s, because the chart does; values.yaml lists what you can set" $name) }}
{{- end }}
{{- end }}
{{- range $name, $text := mergeOverwrite (deepCopy (last .)) (first .) | include "workergate.texts" | fromJson }}
{{- /* Doubled, because Kubernetes would expand $(NAME). */}}
- name: {{ $name | quote }}
  value: {{ $text | replace "$" "$$" | quote }}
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

{{/* For (list $ LABELS) */}}
{{- define "workergate.pod" -}}
{{- $values := (first .).Values -}}
automountServiceAccountToken: false
enableServiceLinks: false
imagePullSecrets: {{ toJson $values.imagePullSecrets }}
terminationGracePeriodSeconds: {{ add $values.drainSeconds 20 }}
topologySpreadConstraints:
  - maxSkew: 1
    topologyKey: kubernetes.io/hostname
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels: {{- last . | nindent 8 }}
{{- end }}

{{/* For (list NAME LABELS). Emptying a node takes one of these pods at a time. */}}
{{- define "workergate.budget" -}}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ first . }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- last . | nindent 6 }}
{{- end }}

{{/* For (list PORT PATH SCHEME). It takes a minute without an answer to restart a container. */}}
{{- define "workergate.liveness" -}}
livenessProbe: {httpGet: {port: {{ first . }}, path: {{ index . 1 }}, scheme: {{ last . | upper }}}, timeoutSeconds: 5, failureThreshold: 6}
{{- end }}

{{/* The Secret whose ca.crt verifies the routers. It is empty without TLS, or with a public authority. */}}
{{- define "workergate.authoritySecret" -}}
{{ if not .Values.router.tlsPublic }}{{ .Values.router.tlsSecret | default "" }}{{ end }}
{{- end }}

{{/* The scheme of the routers' port. */}}
{{- define "workergate.scheme" -}}
{{ empty .Values.router.tlsSecret | ternary "http" "https" }}
{{- end }}

{{/*
A shell command that sets $password for the chart's Redis. It is a hash of the signing key, which
only the routers have, so a Secret that exists already needs no new entry.
*/}}
{{- define "workergate.redisPassword" -}}
digest=$(sha256sum </keys/signing-key); password=${digest%% *}
{{- end }}
