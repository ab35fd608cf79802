{{/* What a pool's `sandbox` adds to its pod, or nothing if it is off. Takes the pool's values. */}}
{{- define "turnpike.sandbox" -}}
{{- $sandbox := .sandbox | default dict }}
{{- if $sandbox.enabled }}
{{- $keys := $sandbox.keys | default dict }}
{{- /* Kubernetes unmasks /proc only for a pod that has a user namespace. */}}
spec: {hostUsers: false}
podSecurityContext:
  seccompProfile: {type: Unconfined}
  appArmorProfile: {type: Unconfined}
securityContext: {procMount: Unmasked}
env:
  TURNPIKE_ISOLATION: sandbox
  {{- range $value, $setting := dict "allowedDomains" "ALLOWED_DOMAINS" "mounts" "SANDBOX_MOUNTS" "variables" "SANDBOX_VARIABLES" "allowGitPush" "ALLOW_GIT_PUSH" "allowEngine" "ALLOW_ENGINE" }}
  {{- with get $sandbox $value }}
  TURNPIKE_{{ $setting }}: {{ join "," . | quote }}
  {{- end }}
  {{- end }}
  {{- range $keys.names }}
  {{ . }}_FILE: /run/secrets/turnpike/{{ . }}
  {{- end }}
{{- with $keys.names }}
{{- /* The whole volume is mounted, since the kubelet never updates a subPath. */}}
mounts:
  - {name: sandbox-keys, mountPath: /run/secrets/turnpike, readOnly: true}
volumes:
  - name: sandbox-keys
    secret:
      secretName: {{ required "sandbox.keys.names needs sandbox.keys.secret, the Secret that has them" $keys.secret | quote }}
      items:
        {{- range . }}
        - {key: {{ quote . }}, path: {{ quote . }}}
        {{- end }}
{{- end }}
{{- end }}
{{- end }}
