{{- $labels := include "workergate.labels" (list . "router") }}
{{- $secret := include "workergate.secret" . }}
{{- $names := list }}
{{- range include "workergate.models" . | fromJson }}{{ $names = append $names .servedName }}{{ end }}
{{- if gt (int .Values.router.replicas) (int .Values.router.maxReplicas) }}
{{- fail "router.replicas is above router.maxReplicas; raise that first, and let the workers roll" }}
{{- end }}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ .Release.Name }}-router
spec:
  replicas: {{ .Values.router.replicas }}
  serviceName: {{ .Release.Name }}-gateway
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  template:
    metadata:
      labels: {{- $labels | nindent 8 }}
    spec:
      {{- include "workergate.pod" (list . $labels) | nindent 6 }}
      containers:
        - name: router
          image: {{ .Values.image | quote }}
          command: [workergate, router]
          {{- include "workergate.confined" . | nindent 10 }}
          ports: [{name: gateway, containerPort: 8080}]
          readinessProbe: {httpGet: {port: 8080, path: /ready}, periodSeconds: 2, timeoutSeconds: 5}
          {{- include "workergate.liveness" (list 8080 "/health") | nindent 10 }}
          env:
            - {name: ROUTER_API_KEY, valueFrom: {secretKeyRef: {name: {{ $secret }}, key: api-key}}}
            - {name: MASTER_TOKEN, valueFrom: {secretKeyRef: {name: {{ $secret }}, key: master-token}}}
            {{- $ours := dict "STATE_DIR" "/state" "ROUTER_HOST" "0.0.0.0" "ROUTER_PORT" 8080
                  "ROUTER_KEYS_FILE" "/keys/named-keys" "ROUTER_MODELS" (join "," $names)
                  "TARGET_UTILISATION" .Values.router.targetUtilisation
                  "DRAIN_SECONDS" .Values.drainSeconds "HANDOVER_SECONDS" 5 }}
            {{- include "workergate.env" (list $ours .Values.router.env) | trim | nindent 12 }}
          volumeMounts:
            - {name: state, mountPath: /state}
            - {name: keys, mountPath: /state/router-signing-key.pem, subPath: signing-key}
            - {name: keys, mountPath: /keys}
      volumes:
        - {name: state, emptyDir: {}}
        - {name: keys, secret: {secretName: {{ $secret }}}}
---
{{ include "workergate.budget" (list (print .Release.Name "-router") $labels) }}
---
# For clients. With ClientIP each stays with one router, which remembers its conversations and job
# keys. AWS gives no address to a load balancer that has any affinity.
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}-gateway
  annotations: {{ include "workergate.texts" .Values.router.serviceAnnotations }}
spec:
  type: {{ .Values.router.serviceType }}
  sessionAffinity: {{ .Values.router.sessionAffinity | default (eq .Values.router.serviceType "LoadBalancer" | ternary "None" "ClientIP") }}
  ports: [{name: http, port: 8080}]
  selector: {{- $labels | nindent 4 }}
{{- range until (int .Values.router.maxReplicas) }}
---
# For the workers, which report to each router, and do so before it is ready.
apiVersion: v1
kind: Service
metadata:
  name: {{ $.Release.Name }}-router-{{ . }}
spec:
  publishNotReadyAddresses: true
  ports: [{name: http, port: 8080}]
  selector:
    statefulset.kubernetes.io/pod-name: {{ $.Release.Name }}-router-{{ . }}
{{- end }}
