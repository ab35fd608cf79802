apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "turnpike.name" . }}
  labels:
    {{- include "turnpike.labels" (dict "root" .) | nindent 4 }}
data:
  config.yaml: |
    {{- include "turnpike.config" . | nindent 4 }}
