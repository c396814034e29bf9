{{- if .Values.monitoring.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ .Release.Name }}-routers
  labels: {{ include "workergate.texts" .Values.monitoring.labels }}
spec:
  selector:
    matchLabels: {{- include "workergate.labels" (list . "router") | nindent 6 }}
  podMetricsEndpoints:
    - port: gateway
      interval: 10s
      {{- if .Values.router.tlsSecret }}
      scheme: https
      tlsConfig:
        {{- with include "workergate.authoritySecret" . }}
        ca: {secret: {name: {{ quote . }}, key: ca.crt}}
        {{- end }}
        serverName: {{ quote .Values.router.tlsServerName }}
      {{- end }}
      authorization:  # only this key, `default`, sees every team's metrics
        credentials: {name: {{ include "workergate.secret" . }}, key: api-key}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ .Release.Name }}-workers
  labels: {{ include "workergate.texts" .Values.monitoring.labels }}
spec:
  selector:
    matchLabels: {{- include "workergate.labels" (list . "worker") | nindent 6 }}
  podMetricsEndpoints:
    - port: status
      interval: 10s
      relabelings:
        - sourceLabels: [__meta_kubernetes_pod_annotation_workergate_model_name]
          targetLabel: model
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ .Release.Name }}-alerts
  labels: {{ include "workergate.texts" .Values.monitoring.labels }}
spec: {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-dashboard
  labels: {grafana_dashboard: "1"}
data:
  workergate.json: {{ .Files.Get "files/dashboard.json" | quote }}
{{- end }}
