{{- if .Values.enforcer.enabled }}
{{- $enforcer := list . "enforcer" }}
{{- $stopping := .Values.enforcer.stopping }}
{{- $scaling := .Values.enforcer.autoscaling }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "pawlgate.metadata" $enforcer | nindent 2 }}
spec:
  {{- if not $scaling.enabled }}
  replicas: {{ .Values.enforcer.replicas }}
  {{- end }}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 25%}
  selector:
    matchLabels: {{- include "pawlgate.selector" $enforcer | nindent 6 }}
  template:
    metadata:
      labels: {{- include "pawlgate.selector" $enforcer | nindent 8 }}
      annotations: {{ toJson .Values.enforcer.podAnnotations }}
    spec:
      {{- include "pawlgate.pod" (list . .Values.enforcer "enforcer") | nindent 6 }}
      terminationGracePeriodSeconds: {{ add $stopping.delaySeconds $stopping.graceSeconds $stopping.drainSeconds }}
      containers:
        - {{ include "pawlgate.enforcer" (list . true) | indent 10 | trim }}
          ports: [{name: api, containerPort: 7400}]
          {{- include "pawlgate.probes" . | nindent 10 }}
          lifecycle:
            preStop:
              exec: {command: [sleep, {{ int $stopping.delaySeconds | quote }}]}
      volumes: {{- include "pawlgate.enforcerVolumes" (list . true) | nindent 8 }}
---
apiVersion: v1
kind: Service
metadata: {{- include "pawlgate.metadata" $enforcer | nindent 2 }}
spec:
  selector: {{- include "pawlgate.selector" $enforcer | nindent 4 }}
  ports: [{name: api, port: 7400, targetPort: api}]
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "pawlgate.metadata" $enforcer | nindent 2 }}
spec:
  maxUnavailable: 25%
  selector:
    matchLabels: {{- include "pawlgate.selector" $enforcer | nindent 6 }}
{{- if $scaling.enabled }}
{{- if gt (int $scaling.minReplicas) (int $scaling.maxReplicas) }}
{{- fail "enforcer.autoscaling.minReplicas is above maxReplicas" }}
{{- end }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {{- include "pawlgate.metadata" $enforcer | nindent 2 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ include "pawlgate.name" $enforcer }}}
  minReplicas: {{ $scaling.minReplicas }}
  maxReplicas: {{ $scaling.maxReplicas }}
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: {{ $scaling.cpuPercent }}}
  behavior:
    # Slowly, since a pod that goes while no control node answers takes its spool with it.
    scaleDown:
      stabilizationWindowSeconds: 600
      policies: [{type: Pods, value: 1, periodSeconds: 120}]
{{- end }}
{{- end }}
