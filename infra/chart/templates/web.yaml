{{- if hasKey (.Values.config | default dict) "web_token" }}
{{- fail "config.web_token would be mounted in the handlers, where agents can read it; put it in the Secret that web.existingSecret names" }}
{{- end }}
{{- /* `helm upgrade --reuse-values` from an earlier chart has no `web` at all. */}}
{{- if (.Values.web).enabled }}
{{- $name := printf "%s-web" (include "turnpike.name" .) }}
{{- $web := dict "root" . "component" "web" "values" .Values.web -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  labels:
    {{- include "turnpike.labels" $web | nindent 4 }}
spec:
  replicas: {{ .Values.web.replicas }}
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels:
      {{- include "turnpike.selector" $web | nindent 6 }}
  template:
    {{- include "turnpike.pod" $web | nindent 4 }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels:
    {{- include "turnpike.labels" $web | nindent 4 }}
spec:
  ipFamilyPolicy: PreferDualStack
  selector:
    {{- include "turnpike.selector" $web | nindent 4 }}
  ports:
    - {name: page, port: 49180, targetPort: page, appProtocol: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $name }}
  labels:
    {{- include "turnpike.labels" $web | nindent 4 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "turnpike.selector" $web | nindent 6 }}
{{- end }}
