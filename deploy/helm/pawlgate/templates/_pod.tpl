{{/* What all pods share. Takes a list: the root context, the component's values, and its name. */}}
{{- define "pawlgate.pod" -}}
{{- $ := first . -}}
{{- $values := index . 1 -}}
{{- $component := list $ (last .) -}}
automountServiceAccountToken: false
# A Service would otherwise add PAWLGATE_* variables, which are how flags are given.
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
topologySpreadConstraints:
  {{- range list "kubernetes.io/hostname" "topology.kubernetes.io/zone" }}
  - topologyKey: {{ . }}
    maxSkew: 1
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels: {{- include "pawlgate.selector" $component | nindent 8 }}
  {{- end }}
{{- with $.Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- with $values.nodeSelector }}
nodeSelector: {{ toJson . }}
{{- end }}
{{- with $values.tolerations }}
tolerations: {{ toJson . }}
{{- end }}
{{- end }}

{{- define "pawlgate.hardened" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{- define "pawlgate.container" -}}
image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{ include "pawlgate.hardened" . }}
{{- end }}

{{- define "pawlgate.env" -}}
- name: POD_NAME
  valueFrom: {fieldRef: {fieldPath: metadata.name}}
- {name: PAWLGATE_DATA, value: /var/lib/pawlgate}
- {name: PAWLGATE_LOG_FORMAT, value: json}
{{- if or .Values.tls.caConfigMap (not .Values.tls.mesh) }}
- {name: PAWLGATE_TLS_CA, value: /etc/pawlgate/ca/ca.crt}
{{- end }}
{{- with .Values.secrets.metrics }}
- name: PAWLGATE_METRICS_TOKEN
  valueFrom: {secretKeyRef: {name: {{ quote . }}, key: token}}
{{- end }}
{{- end }}

{{/* For a node that other pods reach. */}}
{{- define "pawlgate.servingArgs" -}}
{{- if .Values.tls.mesh -}}
- --mesh
{{- else -}}
- --tls-cert=/etc/pawlgate/tls/tls.crt
- --tls-key=/etc/pawlgate/tls/tls.key
{{- end }}
{{- end }}

{{- define "pawlgate.probes" -}}
{{- $scheme := include "pawlgate.scheme" . | upper -}}
startupProbe:
  httpGet: {path: /healthz, port: api, scheme: {{ $scheme }}}
  periodSeconds: 2
  timeoutSeconds: 2
  failureThreshold: 150
livenessProbe:
  httpGet: {path: /healthz, port: api, scheme: {{ $scheme }}}
  timeoutSeconds: 5
  failureThreshold: 6
readinessProbe:
  httpGet: {path: /readyz, port: api, scheme: {{ $scheme }}}
  periodSeconds: 3
  timeoutSeconds: 3
{{- end }}

{{/*
These take a list: the root context, "control" or "enforcer", and whether other pods reach the node.
Whole volumes are mounted, since a subPath would not follow a renewed certificate.
*/}}
{{- define "pawlgate.mounts" -}}
{{- $tls := (first .).Values.tls -}}
- {name: data, mountPath: /var/lib/pawlgate}
{{- if or $tls.caConfigMap (not $tls.mesh) }}
- {name: ca, mountPath: /etc/pawlgate/ca, readOnly: true}
{{- end }}
{{- if and (last .) (not $tls.mesh) }}
- {name: tls, mountPath: /etc/pawlgate/tls, readOnly: true}
{{- end }}
{{- end }}

{{- define "pawlgate.tlsVolumes" -}}
{{- $tls := (first .).Values.tls -}}
{{- $secret := include "pawlgate.tlsSecret" (initial .) | quote -}}
{{- if $tls.caConfigMap }}
- name: ca
  configMap: {name: {{ quote $tls.caConfigMap }}}
{{- else if not $tls.mesh }}
- name: ca
  secret: {secretName: {{ $secret }}, items: [{key: ca.crt, path: ca.crt}]}
{{- end }}
{{- if and (last .) (not $tls.mesh) }}
- name: tls
  secret: {secretName: {{ $secret }}, defaultMode: 288} # 0440
{{- end }}
{{- end }}
