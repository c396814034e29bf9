{{- /* `helm upgrade --reuse-values` from a chart without Redis gives none of these values. */}}
{{- $redis := .Values.redis | default dict }}
{{- if not $redis.existingSecret }}
{{- $name := print .Release.Name "-redis" }}
{{- $labels := include "workergate.labels" (list . "redis") }}
{{- $files := (.Files.Glob "files/redis/*").AsConfig }}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}
spec:
  replicas: 1
  serviceName: {{ $name }}
  podManagementPolicy: Parallel  # so that an upgrade can replace a pod that never got its volume
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  template:
    metadata:
      labels: {{- $labels | nindent 8 }}
      annotations:
        workergate/config: {{ sha256sum $files | quote }}
    spec:
      {{- include "workergate.pod" (list . $labels) | nindent 6 }}
      securityContext: {fsGroup: 10001, fsGroupChangePolicy: OnRootMismatch}
      initContainers:
        # Only this container sees the signing key. A file keeps the password off any command line.
        - name: password
          image: {{ quote .Values.redisImage }}
          command: [sh, -ec, {{ printf "%s; echo requirepass $password >/password/redis.conf" (include "workergate.redisPassword" .) | quote }}]
          {{- include "workergate.confined" . | nindent 10 }}
          volumeMounts:
            - {name: keys, mountPath: /keys}
            - {name: password, mountPath: /password}
      containers:
        - name: redis
          image: {{ quote .Values.redisImage }}
          command: [sh, /config/start-redis.sh, /data, --include, /password/redis.conf]
          {{- include "workergate.confined" . | nindent 10 }}
          ports: [{name: redis, containerPort: 6379}]
          readinessProbe: {tcpSocket: {port: 6379}, periodSeconds: 2}
          volumeMounts:
            - {name: config, mountPath: /config}
            - {name: password, mountPath: /password, readOnly: true}
            - {name: data, mountPath: /data}
      volumes:
        - {name: config, configMap: {name: {{ $name }}}}
        - {name: keys, secret: {secretName: {{ include "workergate.secret" . }}, items: [{key: signing-key, path: signing-key}]}}
        - {name: password, emptyDir: {medium: Memory}}
        - {{ $redis.volume | default (dict "persistentVolumeClaim" (dict "claimName" $name)) | merge (dict "name" "data") | toJson }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}
data: {{- $files | nindent 2 }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
spec:
  ports: [{name: redis, port: 6379}]
  selector: {{- $labels | nindent 4 }}
{{- if not $redis.volume }}
---
# The claim stands alone, because no upgrade can change a StatefulSet's own template of one.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ $name }}
  annotations:
    helm.sh/resource-policy: keep  # it holds the teams' usage and jobs
spec:
  accessModes: [ReadWriteOnce]
  {{- with $redis.storageClassName }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources: {requests: {storage: {{ $redis.size | default "1Gi" | quote }}}}
{{- end }}
{{- if .Values.networkPolicy.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $name }}
spec:
  podSelector:
    matchLabels: {{- $labels | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 6379}]
      from:
        - podSelector:
            matchLabels: {{- include "workergate.labels" (list . "router") | nindent 14 }}
{{- end }}
{{- end }}
