{{- $release := include "turnpike.name" . }}
{{- range $pool, $overrides := .Values.pools }}
{{- $values := mustMergeOverwrite (deepCopy $.Values.handler) $overrides }}
{{- $handler := dict "root" $ "component" "handler" "pool" $pool "values" $values }}
{{- $name := printf "%s-pool-%s" $release $pool }}
{{- if gt (len $name) 54 }}
{{- fail (printf "%s is longer than the 54 characters that KEDA allows; shorten the release's or the pool's name" $name) }}
{{- end }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  labels:
    {{- include "turnpike.labels" $handler | nindent 4 }}
spec:
  {{- if not $values.autoscaling.enabled }}
  replicas: {{ $values.replicas }}
  {{- end }}
  strategy:
    rollingUpdate: {maxSurge: 25%, maxUnavailable: 0}
  selector:
    matchLabels:
      {{- include "turnpike.selector" $handler | nindent 6 }}
  template:
    {{- include "turnpike.pod" $handler | nindent 4 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $name }}
  labels:
    {{- include "turnpike.labels" $handler | nindent 4 }}
spec:
  maxUnavailable: {{ $values.maxUnavailable }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "turnpike.selector" $handler | nindent 6 }}
{{- with $values.autoscaling }}
{{- if .enabled }}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: {{ $name }}
  labels:
    {{- include "turnpike.labels" $handler | nindent 4 }}
spec:
  scaleTargetRef:
    name: {{ $name }}
  minReplicaCount: {{ .minReplicas }}
  maxReplicaCount: {{ .maxReplicas }}
  pollingInterval: {{ .pollingSeconds }}
  cooldownPeriod: {{ .cooldownSeconds }}
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        scaleDown:
          stabilizationWindowSeconds: {{ .cooldownSeconds }}
  triggers:
    # One handler for every `slots` turns that are queued or running.
    - type: metrics-api
      metricType: AverageValue
      metadata:
        url: http://{{ $release }}-relay.{{ $.Release.Namespace }}.svc.{{ $.Values.clusterDomain }}:8080/load?pool={{ $pool }}
        valueLocation: load
        targetValue: {{ quote $values.slots }}
{{- end }}
{{- end }}
{{- end }}
