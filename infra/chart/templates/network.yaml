{{- with .Values.networkPolicy }}
{{- if .enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "turnpike.name" $ }}-relay
  labels:
    {{- include "turnpike.labels" (dict "root" $) | nindent 4 }}
spec:
  podSelector:
    matchLabels:
      {{- include "turnpike.selector" (dict "root" $ "component" "relay") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: http}]
      from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: {{ quote .kedaNamespace }}}
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: {{ quote .monitoringNamespace }}}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "turnpike.name" $ }}-handlers
  labels:
    {{- include "turnpike.labels" (dict "root" $) | nindent 4 }}
spec:
  podSelector:
    matchLabels:
      {{- include "turnpike.selector" (dict "root" $ "component" "handler") | nindent 6 }}
  policyTypes: [Ingress, Egress]
  ingress:
    - ports: [{port: http}]
      from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: {{ quote .monitoringNamespace }}}
  egress:
    {{- $rules := .handlerEgress | default list }}
    {{- range .cloudCredentials }}{{ $rules = append $rules (dict "to" (list (dict "ipBlock" (dict "cidr" .)))) }}{{ end }}
    {{- toYaml $rules | nindent 4 }}
{{- if ($.Values.web).enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "turnpike.name" $ }}-web
  labels:
    {{- include "turnpike.labels" (dict "root" $) | nindent 4 }}
spec:
  podSelector:
    matchLabels:
      {{- include "turnpike.selector" (dict "root" $ "component" "web") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: http}]
      from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: {{ quote .monitoringNamespace }}}
    {{- /* A rule with an empty `from` would let everybody in. */}}
    {{- with .webFrom }}
    - ports: [{port: page}]
      from:
        {{- toYaml . | nindent 8 }}
    {{- end }}
{{- end }}
{{- end }}
{{- end }}
