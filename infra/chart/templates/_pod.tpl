{{/* The pod template of a relay or a handler. Takes the root, the component, its values and, for a handler, its pool. */}}
{{- define "turnpike.pod" -}}
{{- $all := .root.Values }}
{{- $own := .values }}
{{- $image := mustMergeOverwrite (deepCopy $all.image) ($own.image | default dict) }}
{{- $repository := required "image.repository is required: build infra/Dockerfile, and name where you pushed it" $image.repository -}}
metadata:
  labels:
    {{- include "turnpike.labels" . | nindent 4 }}
    {{- with $own.podLabels }}{{ toYaml . | nindent 4 }}{{ end }}
  annotations:
    checksum/config: {{ include "turnpike.config" .root | sha256sum | quote }}
    {{- with $own.podAnnotations }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  terminationGracePeriodSeconds: {{ add $own.drainSeconds 10 }}
  automountServiceAccountToken: false
  enableServiceLinks: false
  securityContext:
    {{- mustMergeOverwrite (deepCopy $all.podSecurityContext) ($own.podSecurityContext | default dict) | toYaml | nindent 4 }}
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
      {{- with pick $own "envFrom" "resources" }}
      {{- toYaml . | nindent 6 }}
      {{- end }}
      securityContext:
        {{- mustMergeOverwrite (deepCopy $all.securityContext) ($own.securityContext | default dict) | toYaml | nindent 8 }}
      ports:
        - {name: http, containerPort: 8080}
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
        - {name: config, mountPath: /etc/turnpike, readOnly: true}
        {{- if .pool }}
        - {name: data, mountPath: /var/lib/turnpike}
        {{- end }}
        {{- with $own.volumeMounts }}{{ toYaml . | nindent 8 }}{{ end }}
  volumes:
    - name: config
      configMap: {name: {{ include "turnpike.name" .root }}}
    {{- if .pool }}
    - name: data
      {{- $source := omit $own.dataVolume "emptyDir" | default $own.dataVolume }}
      {{- toYaml $source | nindent 6 }}
    {{- end }}
    {{- with $own.volumes }}{{ toYaml . | nindent 4 }}{{ end }}
{{- end }}

{{- define "turnpike.env" -}}
{{- $all := .root.Values }}
{{- $env := dict
  "III_URL" $all.engine.url
  "TURNPIKE_NAME" (dict "valueFrom" (dict "fieldRef" (dict "fieldPath" "metadata.name")))
  "TURNPIKE_CONFIG" "/etc/turnpike/config.yaml"
  "TURNPIKE_HTTP_HOST" "0.0.0.0"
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
