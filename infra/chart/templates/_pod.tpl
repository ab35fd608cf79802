{{/* The pod template of any service. Takes the root, the component, its values and, for a handler, its pool. */}}
{{- define "turnpike.pod" -}}
{{- $all := .root.Values }}
{{- $own := .values }}
{{- $image := mustMergeOverwrite (deepCopy $all.image) ($own.image | default dict) }}
{{- $repository := required "image.repository is required: build infra/Dockerfile, and name where you pushed it" $image.repository }}
{{- $storage := include "turnpike.storage" . | fromYaml }}
{{- $sandbox := include "turnpike.sandbox" $own | fromYaml }}
{{- $podContext := deepCopy $all.podSecurityContext }}
{{- range $name, $profile := $sandbox.podSecurityContext }}{{ $_ := set $podContext $name $profile }}{{ end }}
{{- $annotations := dict "checksum/config" (include "turnpike.config" .root | sha256sum) }}
{{- /* Without this, the cluster autoscaler never removes a node that has one of these pods. */}}
{{- $local := list }}
{{- range $storage.volumes }}{{ if hasKey . "emptyDir" }}{{ $local = append $local .name }}{{ end }}{{ end }}
{{- with $local }}{{ $_ := set $annotations "cluster-autoscaler.kubernetes.io/safe-to-evict-local-volumes" (join "," .) }}{{ end -}}
metadata:
  labels:
    {{- include "turnpike.labels" . | nindent 4 }}
    {{- with $own.podLabels }}{{ toYaml . | nindent 4 }}{{ end }}
  annotations:
    {{- mustMergeOverwrite $annotations ($own.podAnnotations | default dict) | toYaml | nindent 4 }}
spec:
  terminationGracePeriodSeconds: {{ add $own.drainSeconds 10 }}
  automountServiceAccountToken: false
  enableServiceLinks: false
  {{- with $sandbox.spec }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
  securityContext:
    {{- mustMergeOverwrite $podContext ($own.podSecurityContext | default dict) | toYaml | nindent 4 }}
  {{- with $all.imagePullSecrets }}
  imagePullSecrets:
    {{- toYaml . | nindent 4 }}
  {{- end }}
  {{- with pick $own "nodeSelector" "tolerations" "affinity" "topologySpreadConstraints" "priorityClassName" "runtimeClassName" "serviceAccountName" }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
  containers:
    - name: {{ .component }}
      image: {{ printf "%s:%s" $repository ($image.tag | default .root.Chart.AppVersion) | quote }}
      imagePullPolicy: {{ $image.pullPolicy }}
      args: [{{ .component }}]
      env:
        {{- include "turnpike.env" . | nindent 8 }}
      {{- with pick $own "envFrom" }}
      {{- toYaml . | nindent 6 }}
      {{- end }}
      resources:
        {{- include "turnpike.resources" $own | nindent 8 }}
      securityContext:
        {{- mustMergeOverwrite (deepCopy $all.securityContext) ($sandbox.securityContext | default dict) ($own.securityContext | default dict) | toYaml | nindent 8 }}
      ports:
        - {name: http, containerPort: 8080}
        {{- if eq .component "web" }}
        - {name: page, containerPort: 49180}
        {{- end }}
      startupProbe:
        httpGet: {path: /healthz, port: http}
        periodSeconds: 1
        failureThreshold: 120
      {{- /* Patient, since a restart ends turns, and agents' builds can starve a handler of CPU for a while. */}}
      livenessProbe:
        httpGet: {path: /healthz, port: http}
        periodSeconds: 10
        timeoutSeconds: 5
        failureThreshold: 6
      readinessProbe:
        httpGet: {path: /readyz, port: http}
        periodSeconds: 3
        timeoutSeconds: 3
      volumeMounts:
        {{- toYaml $storage.mounts | nindent 8 }}
  volumes:
    {{- toYaml $storage.volumes | nindent 4 }}
{{- end }}

{{/* The pod's `volumes` and its container's `mounts`. */}}
{{- define "turnpike.storage" -}}
{{- $mounts := list (dict "name" "config" "mountPath" "/etc/turnpike" "readOnly" true) }}
{{- $volumes := list (dict "name" "config" "configMap" (dict "name" (include "turnpike.name" .root))) }}
{{- if .pool }}
{{- $mounts = append $mounts (dict "name" "data" "mountPath" "/var/lib/turnpike") }}
{{- $volumes = append $volumes (merge (dict "name" "data") (omit .values.dataVolume "emptyDir" | default .values.dataVolume)) }}
{{- end }}
{{- $sandbox := include "turnpike.sandbox" .values | fromYaml }}
{{- $mounts = concat $mounts ($sandbox.mounts | default list) (.values.volumeMounts | default list) }}
{{- $volumes = concat $volumes ($sandbox.volumes | default list) (.values.volumes | default list) }}
{{- if not .pool }}
{{- /* The root of a relay or a web page is read-only, and each caches the workspaces that it reads in /tmp. */}}
{{- $paths := list }}{{ range $mounts }}{{ $paths = append $paths (clean .mountPath) }}{{ end }}
{{- if not (has "/tmp" $paths) }}{{ $mounts = append $mounts (dict "name" "tmp" "mountPath" "/tmp") }}{{ end }}
{{- $wanted := list }}{{ range $mounts }}{{ $wanted = append $wanted .name }}{{ end }}
{{- range $volumes }}{{ $wanted = without $wanted .name }}{{ end }}
{{- if has "tmp" $wanted }}{{ $volumes = append $volumes (dict "name" "tmp" "emptyDir" dict) }}{{ end }}
{{- end }}
{{- dict "mounts" $mounts "volumes" $volumes | toYaml }}
{{- end }}

{{- define "turnpike.env" -}}
{{- $all := .root.Values }}
{{- $env := dict
  "III_URL" $all.engine.url
  "TURNPIKE_NAME" (dict "valueFrom" (dict "fieldRef" (dict "fieldPath" "metadata.name")))
  "TURNPIKE_CONFIG" "/etc/turnpike/config.yaml"
  "TURNPIKE_HTTP_HOST" "*"
  "TURNPIKE_HTTP_PORT" "8080"
  "TURNPIKE_DRAIN_SECONDS" (int .values.drainSeconds)
}}
{{- $secrets := dict
  "TURNPIKE_REDIS_URL" "redis-url"
  "TURNPIKE_NATS_URL" "nats-url"
  "TURNPIKE_S3_ACCESS_KEY" "s3-access-key"
  "TURNPIKE_S3_SECRET_KEY" "s3-secret-key"
}}
{{- with $all.engine.namespace }}{{ $_ := set $env "III_NAMESPACE" . }}{{ end }}
{{- if .pool }}
{{- $_ := set $env "TURNPIKE_POOL" .pool }}
{{- $_ := set $env "TURNPIKE_SLOTS" (int .values.slots) }}
{{- range $name, $value := (include "turnpike.sandbox" .values | fromYaml).env }}{{ $_ := set $env $name $value }}{{ end }}
{{- with .values.maxTurnMemory }}{{ $_ := set $env "TURNPIKE_MAX_TURN_MEMORY_BYTES" (include "turnpike.bytes" .) }}{{ end }}
{{- /* A handler sees the node's whole disk. A turn may go past what the pod requests, so only a limit bounds it. */}}
{{- $shares := dict }}
{{- with include "turnpike.room" .values }}{{ $_ := set $shares "max_cache_bytes" (min (div (mul . 3) 20) (mul 20 1073741824)) }}{{ end }}
{{- with include "turnpike.limit" .values }}{{ $_ := set $shares "max_session_disk_bytes" (min (div (mul . 4) 5) (mul 100 1073741824)) }}{{ end }}
{{- range $setting, $bytes := $shares }}
{{- if not (hasKey $all.config $setting) }}{{ $_ := set $env (printf "TURNPIKE_%s" (upper $setting)) $bytes }}{{ end }}
{{- end }}
{{- else if eq .component "web" }}
{{- $_ := set $env "TURNPIKE_WEB_HOST" "*" }}
{{- $_ := set $env "TURNPIKE_WEB_PORT" "49180" }}
{{- with .values.names }}{{ $_ := set $env "TURNPIKE_WEB_NAMES" (join "," .) }}{{ end }}
{{- $reference := dict "name" .values.existingSecret "key" "token" "optional" false }}
{{- $_ := set $env "TURNPIKE_WEB_TOKEN" (dict "valueFrom" (dict "secretKeyRef" $reference)) }}
{{- else }}
{{- $_ := set $secrets "III_TOKEN" "iii-token" }}
{{- end }}
{{- range $name, $key := $secrets }}
{{- $reference := dict "name" $all.existingSecret "key" $key "optional" (not (hasSuffix "-url" $key)) }}
{{- $_ := set $env $name (dict "valueFrom" (dict "secretKeyRef" $reference)) }}
{{- end }}
{{- range $name, $value := .values.env }}{{ $_ := set $env $name $value }}{{ end }}
{{- $list := list }}
{{- range $name, $value := $env }}
{{- $entry := kindIs "map" $value | ternary $value (dict "value" (toString $value)) }}
{{- $list = append $list (merge (dict "name" $name) $entry) }}
{{- end }}
{{- toYaml $list }}
{{- end }}
