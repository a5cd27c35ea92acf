{{/* An enforcer's container and volumes. Each takes a list: the root context, and whether other pods reach it. */}}
{{- define "pawlgate.enforcer" -}}
{{- $ := first . -}}
{{- $enforcer := $.Values.enforcer -}}
{{- if not (or $enforcer.controlUrls $.Values.control.enabled) -}}
{{- fail "without control.enabled, give enforcer.controlUrls" -}}
{{- end -}}
name: enforcer
{{ include "pawlgate.container" $ }}
args:
  - enforcer
  - --name=$(POD_NAME)
  - --control={{ join "," $enforcer.controlUrls | default (include "pawlgate.controlUrls" $) }}
  - --grace={{ int $enforcer.stopping.graceSeconds }}s
  - --max-spool-size={{ int $enforcer.spoolMiB }}MiB
  {{- if $.Values.secrets.upstreams }}
  - --secrets=/etc/pawlgate/secrets
  {{- end }}
  {{- if last . }}
  - --listen=0.0.0.0:7400
  {{- include "pawlgate.servingArgs" $ | nindent 2 }}
  {{- else }}
  - --listen=127.0.0.1:7400
  {{- end }}
env:
  {{- include "pawlgate.env" $ | nindent 2 }}
  - name: PAWLGATE_REDIS
    valueFrom: {secretKeyRef: {name: {{ quote $.Values.secrets.redis }}, key: url}}
  - name: PAWLGATE_JOIN_TOKEN
    valueFrom: {secretKeyRef: {name: {{ quote $.Values.secrets.join }}, key: token}}
  {{- with $enforcer.env }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
resources: {{ toJson $enforcer.resources }}
volumeMounts:
  {{- include "pawlgate.mounts" (list $ "enforcer" (last .)) | nindent 2 }}
  {{- if $.Values.secrets.upstreams }}
  - {name: secrets, mountPath: /etc/pawlgate/secrets, readOnly: true}
  {{- end }}
{{- end }}

{{- define "pawlgate.enforcerVolumes" -}}
{{- $ := first . -}}
{{- $spool := int $.Values.enforcer.spoolMiB -}}
# The spool and the node's credential outlast the container, though not the pod.
- name: data
  emptyDir: {sizeLimit: {{ add $spool (div $spool 4) 64 }}Mi}
{{- with $.Values.secrets.upstreams }}
- name: secrets
  secret: {secretName: {{ quote . }}, defaultMode: 288} # 0440
{{- end }}
{{- include "pawlgate.tlsVolumes" (list $ "enforcer" (last .)) }}
{{- end }}
