{{- define "turnpike.name" -}}
{{- $name := contains "turnpike" .Release.Name | ternary .Release.Name (printf "%s-turnpike" .Release.Name) -}}
{{- $name | trunc 57 | trimSuffix "-" -}}
{{- end }}

{{/* Takes the root, and optionally a component and a pool. */}}
{{- define "turnpike.selector" -}}
app.kubernetes.io/name: turnpike
app.kubernetes.io/instance: {{ .root.Release.Name | quote }}
{{- with .component }}
app.kubernetes.io/component: {{ . }}
{{- end }}
{{- with .pool }}
turnpike/pool: {{ quote . }}
{{- end }}
{{- end }}

{{- define "turnpike.labels" -}}
{{ include "turnpike.selector" . }}
app.kubernetes.io/version: {{ .root.Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .root.Release.Service }}
helm.sh/chart: {{ .root.Chart.Name }}-{{ .root.Chart.Version }}
{{- end }}

{{/* The relay must know a pool before it has had a handler, or nothing would scale it from zero. */}}
{{- define "turnpike.config" -}}
{{- $pools := dict }}
{{- range keys .Values.pools }}{{ $_ := set $pools . dict }}{{ end }}
{{- mustMergeOverwrite (dict "pools" $pools) (deepCopy .Values.config) | toYaml }}
{{- end }}
