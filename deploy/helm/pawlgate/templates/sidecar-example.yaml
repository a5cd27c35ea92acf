{{- if .Values.sidecarExample.enabled }}
{{- $agent := list . "agent" }}
{{- $stopping := .Values.enforcer.stopping }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "pawlgate.metadata" $agent | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "pawlgate.selector" $agent | nindent 6 }}
  template:
    metadata:
      labels: {{- include "pawlgate.selector" $agent | nindent 8 }}
      annotations: {{ toJson .Values.enforcer.podAnnotations }}
    spec:
      {{- include "pawlgate.pod" (list . .Values.enforcer "agent") | nindent 6 }}
      # The agent stops first, and is given 30 s for that.
      terminationGracePeriodSeconds: {{ add 30 $stopping.graceSeconds $stopping.drainSeconds }}
      initContainers:
        - {{ include "pawlgate.enforcer" (list . false) | indent 10 | trim }}
          # This makes it a sidecar: ready before the agent starts, and stopped after it.
          restartPolicy: Always
          # The kubelet cannot reach the pod's loopback, so these ask from within.
          startupProbe:
            exec: {command: [probe, "7400", /readyz]}
            periodSeconds: 2
            timeoutSeconds: 3
            failureThreshold: 150
          livenessProbe:
            exec: {command: [probe, "7400", /healthz]}
            timeoutSeconds: 5
            failureThreshold: 6
      containers:
        # It mounts none of the enforcer's volumes, and so holds none of its secrets.
        - name: agent
          image: {{ required "sidecarExample.agentImage is needed" .Values.sidecarExample.agentImage | quote }}
          {{- include "pawlgate.hardened" . | nindent 10 }}
          env:
            - {name: PAWLGATE_URL, value: "http://127.0.0.1:7400"}
      volumes: {{- include "pawlgate.enforcerVolumes" (list . false) | nindent 8 }}
{{- end }}
