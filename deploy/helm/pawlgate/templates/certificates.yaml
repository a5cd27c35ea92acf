{{- if and .Values.tls.issuerRef (not .Values.tls.mesh) }}
{{- range $name := list "control" "enforcer" }}
{{- $component := list $ $name }}
{{- if or (get $.Values $name).enabled (and (eq $name "enforcer") $.Values.sidecarExample.enabled) }}
{{- $service := include "pawlgate.name" $component }}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata: {{- include "pawlgate.metadata" $component | nindent 2 }}
spec:
  secretName: {{ include "pawlgate.tlsSecret" $component | quote }}
  issuerRef: {{ toJson $.Values.tls.issuerRef }}
  privateKey: {algorithm: ECDSA, size: 256}
  usages: [digital signature, server auth]
  dnsNames:
    - {{ include "pawlgate.host" $component }}
    - {{ $service }}.{{ $.Release.Namespace }}.svc
    - {{ $service }}.{{ $.Release.Namespace }}
    - {{ $service }}
    # For `kubectl port-forward`.
    - localhost
    {{- if eq $name "control" }}
    - "*.{{ include "pawlgate.host" (list $ "peers") }}"
    {{- end }}
{{- end }}
{{- end }}
{{- end }}
