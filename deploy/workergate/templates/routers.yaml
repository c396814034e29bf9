{{- $labels := include "workergate.labels" (list . "router") }}
{{- $secret := include "workergate.secret" . }}
{{- $scheme := include "workergate.scheme" . }}
{{- $ownRedis := (.Values.redis).existingSecret }}
{{- $names := list }}
{{- range include "workergate.models" . | fromJson }}{{ $names = append $names .servedName }}{{ end }}
{{- $endpoints := list }}
{{- range $model, $name := (.Values.vast).endpoints }}{{ $endpoints = append $endpoints (printf "%s=%s" $model $name) }}{{ end }}
{{- if not (or $names $endpoints) }}
{{- fail "there is nothing to serve; set models or vast.endpoints" }}
{{- end }}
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
          {{- if $ownRedis }}
          command: [workergate, router]
          {{- else }}
          command: [sh, -ec, {{ printf "%s; export REDIS_URL=redis://:$password@%s-redis:6379; exec workergate router" (include "workergate.redisPassword" .) .Release.Name | quote }}]
          {{- end }}
          {{- include "workergate.confined" . | nindent 10 }}
          ports: [{name: gateway, containerPort: 8080}]
          readinessProbe: {httpGet: {port: 8080, path: /ready, scheme: {{ upper $scheme }}}, periodSeconds: 2, timeoutSeconds: 5}
          {{- include "workergate.liveness" (list 8080 "/health" $scheme) | nindent 10 }}
          {{- with .Values.router.secretEnv }}
          envFrom:
            {{- range . }}
            - {secretRef: {name: {{ quote . }}}}
            {{- end }}
          {{- end }}
          env:
            - {name: ROUTER_API_KEY, valueFrom: {secretKeyRef: {name: {{ $secret }}, key: api-key}}}
            - {name: MASTER_TOKEN, valueFrom: {secretKeyRef: {name: {{ $secret }}, key: master-token}}}
            {{- with $ownRedis }}
            - {name: REDIS_URL, valueFrom: {secretKeyRef: {name: {{ quote . }}, key: url}}}
            {{- end }}
            {{- if $endpoints }}
            - {name: VAST_API_KEY, valueFrom: {secretKeyRef: {name: {{ required "vast.endpoints needs vast.existingSecret" .Values.vast.existingSecret | quote }}, key: api-key}}}
            {{- end }}
            {{- $ours := dict "STATE_DIR" "/state" "ROUTER_HOST" "0.0.0.0" "ROUTER_PORT" 8080
                  "ROUTER_KEYS_FILE" "/keys/named-keys" "ROUTER_MODELS" (join "," $names)
                  "ROUTER_TEAMS_FILE" "/teams/teams.yaml" "VAST_ENDPOINTS" (join "," $endpoints)
                  "TARGET_UTILISATION" .Values.router.targetUtilisation
                  "DRAIN_SECONDS" .Values.drainSeconds "HANDOVER_SECONDS" 5 }}
            {{- if .Values.router.tlsSecret }}
            {{- $_ := merge $ours (dict "TLS_CERT_FILE" "/tls/tls.crt" "TLS_KEY_FILE" "/tls/tls.key") }}
            {{- end }}
            {{- /* The name outlasts the keys, and so does the usage that is stored under it. */}}
            {{- if not (hasKey (.Values.router.env | default dict) "FLEET_NAME") }}
            {{- $_ := set $ours "FLEET_NAME" (printf "%s.%s" .Release.Name .Release.Namespace) }}
            {{- end }}
            {{- /* Redis has the only volume that all routers reach. These limits fit its 1Gi. */}}
            {{- $env := deepCopy (.Values.router.env | default dict) }}
            {{- if not $env.JOB_STORAGE }}
            {{- $env = mergeOverwrite (dict "JOB_STORAGE_MB" 100 "MAX_JOBS" 50000) $env (dict "JOB_STORAGE" "redis") }}
            {{- end }}
            {{- include "workergate.env" (list $ours $env) | trim | nindent 12 }}
          volumeMounts:
            - {name: state, mountPath: /state}
            - {name: keys, mountPath: /state/router-signing-key.pem, subPath: signing-key}
            - {name: keys, mountPath: /keys}
            - {name: teams, mountPath: /teams}
            {{- if .Values.router.tlsSecret }}
            - {name: tls, mountPath: /tls}
            {{- end }}
      volumes:
        - {name: state, emptyDir: {}}
        - {name: keys, secret: {secretName: {{ $secret }}}}
        - {name: teams, configMap: {name: {{ .Release.Name }}-teams}}
        {{- with .Values.router.tlsSecret }}
        - {name: tls, secret: {secretName: {{ quote . }}}}
        {{- end }}
---
# It is there without any teams too, so that adding the first restarts no router.
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-teams
data:
  {{- /* JSON is YAML too, and toYaml would write nine million as 9e+06. */}}
  teams.yaml: {{ .Values.teams | default dict | toPrettyJson | quote }}
---
{{ include "workergate.budget" (list (print .Release.Name "-router") $labels) }}
---
# For clients. With ClientIP each stays with one router, which remembers its conversations.
# AWS gives no address to a load balancer that has any affinity.
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}-gateway
  annotations: {{ include "workergate.texts" .Values.router.serviceAnnotations }}
spec:
  type: {{ .Values.router.serviceType }}
  sessionAffinity: {{ .Values.router.sessionAffinity | default (eq .Values.router.serviceType "LoadBalancer" | ternary "None" "ClientIP") }}
  ports: [{name: {{ $scheme }}, port: 8080}]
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
  ports: [{name: {{ $scheme }}, port: 8080}]
  selector:
    statefulset.kubernetes.io/pod-name: {{ $.Release.Name }}-router-{{ . }}
{{- end }}
