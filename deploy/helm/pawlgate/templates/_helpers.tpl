{{/* Short enough for a StatefulSet's labels, once a suffix is added. */}}
{{- define "pawlgate.fullname" -}}
{{- contains "pawlgate" .Release.Name | ternary .Release.Name (print "pawlgate-" .Release.Name) | trunc 43 | trimSuffix "-" -}}
{{- end }}

{{/* These take a list: the root context, and a component's name. */}}
{{- define "pawlgate.name" -}}
{{ include "pawlgate.fullname" (first .) }}-{{ last . }}
{{- end }}

{{- define "pawlgate.host" -}}
{{- $ := first . -}}
{{ include "pawlgate.name" . }}.{{ $.Release.Namespace }}.svc.{{ $.Values.clusterDomain }}
{{- end }}

{{- define "pawlgate.tlsSecret" -}}
{{ get (first .).Values.tls (print (last .) "Secret") | default (print (include "pawlgate.name" .) "-tls") }}
{{- end }}

{{- define "pawlgate.selector" -}}
app.kubernetes.io/name: pawlgate
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "pawlgate.metadata" -}}
{{- $ := first . -}}
name: {{ include "pawlgate.name" . }}
namespace: {{ $.Release.Namespace | quote }}
labels:
  {{- include "pawlgate.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ $.Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ $.Release.Service }}
{{- end }}

{{- define "pawlgate.scheme" -}}
{{ .Values.tls.mesh | ternary "http" "https" }}
{{- end }}

{{/* Takes a list: the root context, and a control pod's name. */}}
{{- define "pawlgate.controlUrl" -}}
{{- $ := first . -}}
{{ include "pawlgate.scheme" $ }}://{{ last . }}.{{ include "pawlgate.host" (list $ "peers") }}:7401
{{- end }}

{{- define "pawlgate.controlUrls" -}}
{{- $urls := list -}}
{{- range until (int .Values.control.replicas) -}}
{{- $urls = append $urls (include "pawlgate.controlUrl" (list $ (printf "%s-%d" (include "pawlgate.name" (list $ "control")) .))) -}}
{{- end -}}
{{ join "," $urls }}
{{- end }}
