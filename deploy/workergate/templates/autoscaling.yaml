{{- $scaled := dict }}
{{- range $name, $model := include "workergate.models" . | fromJson }}
{{- if $model.autoscaling.enabled }}
{{- $fullName := printf "%s-worker-%s" $.Release.Name $name }}
{{- if hasKey $scaled $model.servedName }}
{{- fail (printf "models.%s and models.%s would each scale to all of their model's demand; autoscale only one" (get $scaled $model.servedName) $name) }}
{{- else if gt $model.autoscaling.minReplicas $model.autoscaling.maxReplicas }}
{{- fail (printf "models.%s: autoscaling.minReplicas is above maxReplicas" $name) }}
{{- else if gt (len $fullName) 54 }}
{{- fail (printf "%s is longer than the 54 characters that KEDA allows; shorten the entry's name" $fullName) }}
{{- end }}
{{- $_ := set $scaled $model.servedName $name }}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: {{ $fullName }}
spec:
  scaleTargetRef: {name: {{ $fullName }}}
  minReplicaCount: {{ $model.autoscaling.minReplicas }}
  maxReplicaCount: {{ $model.autoscaling.maxReplicas }}
  pollingInterval: 10
  triggers:
    - type: prometheus
      metadata:
        serverAddress: {{ $.Values.monitoring.prometheusUrl | required "autoscaling needs monitoring.prometheusUrl" | quote }}
        {{- /* Every router hears every worker, so a sum would count the demand twice. */}}
        query: {{ printf `max(workergate_gateway_workers_needed{namespace=%q, pod=~"%s-router-[0-9]+", model=%q})` $.Release.Namespace $.Release.Name $model.servedName | quote }}
        threshold: "1"
        ignoreNullValues: "false"  # without a reading, the workers stay
{{- end }}
{{- end }}
