{{- $engines := .Files.Get "files/engines.yaml" | fromYaml }}
{{- $routers := list }}
{{- range until (int .Values.router.maxReplicas) }}
{{- $routers = append $routers (printf "%s://%s-router-%d:8080" (include "workergate.scheme" $) $.Release.Name .) }}
{{- end }}

{{- range $name, $model := include "workergate.models" . | fromJson }}
{{- $fullName := printf "%s-worker-%s" $.Release.Name $name }}
{{- $labels := printf "%s\nworkergate/model: %q" (include "workergate.labels" (list $ "worker")) $name }}
{{- $engine := get $engines $model.backend | default (dict "launches" true) }}
{{- $hasGpu := or $model.gpus (contains "/" (toJson ($model.resources.limits | default dict))) }}
{{- if not (or (hasKey $engines $model.backend) (and $model.profile (not $model.backend))) }}
{{- fail (printf "models.%s: give a profile, or one of these as backend: %s" $name (keys $engines | sortAlpha | join ", ")) }}
{{- else if and $engine.needsModel (not $model.model) }}
{{- fail (printf "models.%s: give the model that %s should serve" $name $model.backend) }}
{{- else if and $engine.launches $engine.image (not (or $hasGpu $engine.cpuImage $model.image)) }}
{{- fail (printf "models.%s: give its gpus, or an image of %s that needs none" $name $model.backend) }}
{{- end }}
{{- /* A profile that `workergate build` has packed is only in its image, so the services run there too. */}}
{{- $ourImage := hasPrefix "/" $model.profile | ternary $model.image "" | default $.Values.image }}
{{- $engineImage := $model.image | default (and (not $hasGpu) $engine.cpuImage) | default $engine.image | default $.Values.image }}
{{- $imageKind := ne $engineImage $ourImage | ternary "other" (eq $ourImage $.Values.image | ternary "services" "packed") }}
{{- $likeness := omit $model "replicas" "autoscaling" "maxUnavailable" | toJson | print $engineImage | sha256sum | trunc 16 }}
{{- /* USE_SSL is off: each router has a root certificate of its own. */}}
{{- $ours := dict "BACKEND" $model.backend "ENGINE_PROFILE" $model.profile "MODEL_NAME" $model.servedName
      "GPU_COUNT" $model.gpus "MODEL_LOG" "/var/log/engine/model.log" "STATE_DIR" "/state"
      "WORKER_PORT" 3000 "STATUS_HOST" "0.0.0.0" "STATUS_PORT" 9300 "USE_SSL" false
      "REPORT_ADDR" (join "," $routers) "REPORT_TO_ALL" true "SCORE_GROUP" $likeness
      "DRAIN_SECONDS" $.Values.drainSeconds "HANDOVER_SECONDS" 2 "NVIDIA_VISIBLE_DEVICES" "void" }}
{{- /* Workers trust the authority and not the certificate, because pods get a renewed one at different times. */}}
{{- if $.Values.router.tlsSecret }}
{{- $_ := set $ours "ROUTER_SERVER_NAME" (required "with router.tlsSecret, give a name in its certificate as router.tlsServerName" $.Values.router.tlsServerName) }}
{{- end }}
{{- if include "workergate.authoritySecret" $ }}{{ $_ := set $ours "ROUTER_CA_FILE" "/router-tls/ca.crt" }}{{ end }}
{{- $secrets := list }}
{{- range $model.secretEnv }}{{ $secrets = append $secrets (dict "secretRef" (dict "name" .)) }}{{ end }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $fullName }}
spec:
  {{- if not $model.autoscaling.enabled }}
  replicas: {{ $model.replicas }}
  {{- end }}
  progressDeadlineSeconds: 3900
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: {{ $model.maxUnavailable }}}
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  template:
    metadata:
      labels: {{- $labels | nindent 8 }}
      annotations:
        workergate/model-name: {{ $model.servedName | quote }}
    spec:
      {{- include "workergate.pod" (list $ $labels) | nindent 6 }}
      securityContext: {fsGroup: 10001, fsGroupChangePolicy: OnRootMismatch}
      nodeSelector: {{ include "workergate.texts" $model.nodeSelector }}
      tolerations: {{ toJson $model.tolerations }}
      {{- with $model.runtimeClassName }}
      runtimeClassName: {{ quote . }}
      {{- end }}
      # A stop goes backwards: the proxy drains while all the others still run, and Redis is last.
      initContainers:
        - name: prepare
          image: {{ quote $ourImage }}
          command: [/opt/workergate/venv/bin/python, -m, workergate_cli.launch.pod, /launch, /files, {{ $imageKind }}]
          workingDir: /app
          {{- include "workergate.confined" $ | nindent 10 }}
          terminationMessagePolicy: FallbackToLogsOnError
          envFrom: {{ toJson $secrets }}
          env: {{- include "workergate.env" (list $ours $model.env) | trim | nindent 12 }}
          volumeMounts:
            - {name: launch, mountPath: /launch}
            - {name: files, mountPath: /files}
            - {name: local, mountPath: /app/local}
        - name: redis
          restartPolicy: Always
          image: {{ quote $.Values.redisImage }}
          command: [sh, /launch/start-redis.sh, /state, --port, "0", --unixsocket, /state/redis.sock]
          {{- include "workergate.confined" $ | nindent 10 }}
          volumeMounts:
            - {name: launch, mountPath: /launch, readOnly: true}
            - {name: state, mountPath: /state}
        {{- $service := dict "root" $ "image" $ourImage "secrets" $secrets "env" (list $ours $model.env) }}
        - {{- include "workergate.service" (set $service "name" "reporter") | nindent 10 }}
          restartPolicy: Always
          ports: [{name: status, containerPort: 9300}]
          {{- include "workergate.liveness" (list 9300 "/live" "http") | nindent 10 }}
        {{- if $engine.launches }}
        # It listens on loopback. It needs no probe, because the bencher ends it after a lasting failure.
        - name: engine
          restartPolicy: Always
          image: {{ quote $engineImage }}
          command: [sh, /launch/start.sh]
          securityContext:
            allowPrivilegeEscalation: false
            {{- with $engine.user }}
            runAsUser: {{ int . }}
            runAsGroup: {{ int . }}
            {{- end }}
          {{- $gpus := $model.gpus | empty | ternary dict (dict "limits" (dict "nvidia.com/gpu" $model.gpus)) }}
          resources: {{ merge $gpus $model.resources | toJson }}
          envFrom: {{ toJson $secrets }}
          {{- $its := pick $ours "MODEL_NAME" "MODEL_LOG" "GPU_COUNT" | merge (dict "STATE_DIR" "/engine-state" "MODEL_LOG_MODE" "644") }}
          {{- if not $hasGpu }}{{ $_ := set $its "NVIDIA_VISIBLE_DEVICES" "void" }}{{ end }}
          {{- $theirs := deepCopy $model.env | mergeOverwrite (dict "HOME" "/workspace") }}
          {{- /* A Secret in `secretEnv` may hold the worker's secrets too. An empty value here wins over it. */}}
          {{- range list "JOB_STORAGE_ACCESS_KEY" "JOB_STORAGE_SECRET_KEY" "MASTER_TOKEN" "PYWORKER_REPO" "REDIS_URL" "ROUTER_API_KEY" "VAST_API_KEY" "WORKER_REPO" }}
          {{- $_ := set $its . "" }}{{ $_ := unset $theirs . }}
          {{- end }}
          env: {{- include "workergate.env" (list $its $theirs) | trim | nindent 12 }}
          volumeMounts:
            - {name: launch, mountPath: /launch, readOnly: true}
            - {name: local, mountPath: /app/local, readOnly: true}
            - {name: engine-state, mountPath: /engine-state}
            - {name: model-log, mountPath: /var/log/engine}
            - {name: workspace, mountPath: /workspace}
            - {name: shared-memory, mountPath: /dev/shm}
        {{- end }}
        - {{- include "workergate.service" (set $service "name" "bencher") | nindent 10 }}
          restartPolicy: Always
      containers:
        - {{- include "workergate.service" (set $service "name" "proxy") | nindent 10 }}
          ports: [{name: worker, containerPort: 3000}]
          readinessProbe: {httpGet: {port: 9300, path: /ready}, periodSeconds: 2, timeoutSeconds: 5}
          {{- include "workergate.liveness" (list 3000 "/ping" "http") | nindent 10 }}
      volumes:
        - {name: launch, emptyDir: {}}
        - {name: local, emptyDir: {}}
        - {name: state, emptyDir: {}}
        - {name: engine-state, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
        - {name: model-log, emptyDir: {}}
        - {name: shared-memory, emptyDir: {medium: Memory}}
        {{- with include "workergate.authoritySecret" $ }}
        - {name: router-tls, secret: {secretName: {{ quote . }}, items: [{key: ca.crt, path: ca.crt}]}}
        {{- end }}
        - {name: files, configMap: {name: {{ $fullName }}}}
        - {{ $model.workspace | default (dict "emptyDir" dict) | merge (dict "name" "workspace") | toJson }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $fullName }}
data: {{ toJson $model.files }}
---
{{ include "workergate.budget" (list $fullName $labels) }}
{{- end }}

{{- define "workergate.service" -}}
name: {{ .name }}
image: {{ quote .image }}
command: [/opt/workergate/venv/bin/workergate, {{ .name }}]
workingDir: /app
{{ include "workergate.confined" .root }}
envFrom: {{ toJson .secrets }}
env:
  - {name: PUBLIC_IPADDR, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
  - {name: MASTER_TOKEN, valueFrom: {secretKeyRef: {name: {{ include "workergate.secret" .root }}, key: master-token}}}
  {{- include "workergate.env" .env | trim | nindent 2 }}
volumeMounts:
  - {name: state, mountPath: /state}
  - {name: tmp, mountPath: /tmp}
  - {name: local, mountPath: /app/local, readOnly: true}
  - {name: model-log, mountPath: /var/log/engine, readOnly: true}
  - {name: workspace, mountPath: /workspace, readOnly: true}
  {{- if include "workergate.authoritySecret" .root }}
  - {name: router-tls, mountPath: /router-tls}
  {{- end }}
{{- end }}
