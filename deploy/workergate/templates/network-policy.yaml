{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ .Release.Name }}-workers
spec:
  podSelector:
    matchLabels: {{- include "workergate.labels" (list . "worker") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 3000}]
      from:
        - podSelector:
            matchLabels: {{- include "workergate.labels" (list . "router") | nindent 14 }}
        {{- range .Values.networkPolicy.ticketClients }}
        - {{ toJson . }}
        {{- end }}
    {{- with .Values.networkPolicy.monitoring }}
    - ports: [{port: 9300}]
      from: {{ toJson . }}
    {{- end }}
{{- end }}
