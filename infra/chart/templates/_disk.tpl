{{/* A pod's `resources`, with its `ephemeralStorage` requested unless they name that resource. Takes its values. */}}
{{- define "turnpike.resources" -}}
{{- $resources := deepCopy (.resources | default dict) }}
{{- $named := merge dict ($resources.requests | default dict) ($resources.limits | default dict) }}
{{- if and .ephemeralStorage (not (get $named "ephemeral-storage")) }}
{{- $_ := set $resources "requests" (merge (dict "ephemeral-storage" .ephemeralStorage) ($resources.requests | default dict)) }}
{{- end }}
{{- toYaml $resources }}
{{- end }}

{{/* The bytes that a handler's data volume may hold, or nothing if its values set no limit. */}}
{{- define "turnpike.limit" -}}
{{- $sizes := list }}
{{- if $source := omit .dataVolume "emptyDir" }}
{{- $sizes = list (dig "ephemeral" "volumeClaimTemplate" "spec" "resources" "requests" "storage" "" $source) }}
{{- else }}
{{- $sizes = list (get (.dataVolume.emptyDir | default dict) "sizeLimit") (get ((.resources | default dict).limits | default dict) "ephemeral-storage") }}
{{- end }}
{{- $least := 0 }}
{{- range compact $sizes }}
{{- $bytes := include "turnpike.bytes" . | int64 }}
{{- $least = min $bytes ($least | default $bytes) }}
{{- end }}
{{- with $least }}{{ . }}{{ end }}
{{- end }}

{{/* The bytes that a handler's data volume can count on: its limit, or else what an emptyDir's pod requests. */}}
{{- define "turnpike.room" -}}
{{- $requests := (include "turnpike.resources" . | fromYaml).requests | default dict }}
{{- with include "turnpike.limit" . }}{{ . }}
{{- else }}
{{- if not (omit .dataVolume "emptyDir") }}{{ with get $requests "ephemeral-storage" }}{{ include "turnpike.bytes" . }}{{ end }}{{ end }}
{{- end }}
{{- end }}

{{/* A quantity of Kubernetes', such as 1.5Gi, in bytes. */}}
{{- define "turnpike.bytes" -}}
{{- $units := dict "" 1 "k" 1e3 "M" 1e6 "G" 1e9 "T" 1e12 "P" 1e15 "Ki" 1024 "Mi" 1048576 "Gi" 1073741824 "Ti" 1099511627776 "Pi" 1125899906842624 }}
{{- $number := regexFind "^[0-9.]+([eE][+]?[0-9]+)?" (toString .) }}
{{- $unit := get $units (trimPrefix $number (toString .)) }}
{{- if not (and $number $unit) }}{{ fail (printf "%v is not a size; write one such as 10Gi" .) }}{{ end }}
{{- mulf $number $unit | int64 }}
{{- end }}
