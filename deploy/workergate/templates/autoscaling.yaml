{{- range $name, $model := include "workergate.models" . | fromJson }}
{{- if $model.autoscaling.enabled }}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: {{ $.Release.Name }}-worker-{{ $name }}
spec:
  scaleTargetRef: {name: {{ $.Release.Name }}-worker-{{ $name }}}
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
