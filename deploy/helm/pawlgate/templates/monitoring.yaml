{{- $monitoring := .Values.monitoring }}
{{- range $name := list "control" "enforcer" }}
{{- $component := list $ $name }}
{{- if and $monitoring.podMonitor (get $.Values $name).enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "pawlgate.metadata" $component | nindent 2 }}
    {{- with $monitoring.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  selector:
    matchLabels: {{- include "pawlgate.selector" $component | nindent 6 }}
  podMetricsEndpoints:
    - port: api
      interval: 15s
      scheme: {{ include "pawlgate.scheme" $ }}
      authorization:
        credentials:
          name: {{ required "monitoring.podMonitor needs secrets.metrics" $.Values.secrets.metrics | quote }}
          key: token
      {{- if not $.Values.tls.mesh }}
      tlsConfig:
        serverName: {{ include "pawlgate.host" $component }}
        {{- with $.Values.tls.caConfigMap }}
        ca: {configMap: {name: {{ quote . }}, key: ca.crt}}
        {{- else }}
        ca: {secret: {name: {{ include "pawlgate.tlsSecret" $component | quote }}, key: ca.crt}}
        {{- end }}
      {{- end }}
{{- end }}
{{- end }}
{{- with $monitoring.rules }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "pawlgate.metadata" (list $ "alerts") | nindent 2 }}
    {{- with $monitoring.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec: {{- nindent 2 . }}
{{- end }}
