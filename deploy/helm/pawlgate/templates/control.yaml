{{- if .Values.control.enabled }}
{{- $control := list . "control" }}
apiVersion: apps/v1
kind: StatefulSet
metadata: {{- include "pawlgate.metadata" $control | nindent 2 }}
spec:
  replicas: {{ .Values.control.replicas }}
  serviceName: {{ include "pawlgate.name" (list . "peers") }}
  # No founder is ready before all answer, so they must start together.
  podManagementPolicy: Parallel
  # Readiness does not wait for the Raft log, so let a node catch up before the next is replaced.
  minReadySeconds: 10
  selector:
    matchLabels: {{- include "pawlgate.selector" $control | nindent 6 }}
  template:
    metadata:
      labels: {{- include "pawlgate.selector" $control | nindent 8 }}
      annotations: {{ toJson .Values.control.podAnnotations }}
    spec:
      {{- include "pawlgate.pod" (list . .Values.control "control") | nindent 6 }}
      terminationGracePeriodSeconds: 30
      containers:
        - name: control
          {{- include "pawlgate.container" . | nindent 10 }}
          args:
            - control
            - --listen=0.0.0.0:7401
            - --advertise={{ include "pawlgate.controlUrl" (list . "$(POD_NAME)") }}
            - --peers={{ include "pawlgate.controlUrls" . }}
            {{- include "pawlgate.servingArgs" . | nindent 12 }}
          env:
            {{- include "pawlgate.env" . | nindent 12 }}
            - name: PAWLGATE_POSTGRES
              valueFrom: {secretKeyRef: {name: {{ quote .Values.secrets.control }}, key: postgres-url}}
            # As variables, these two also serve the commands that are run by `kubectl exec`.
            - {name: PAWLGATE_SECRET_FILE, value: /etc/pawlgate/root/secret}
            - {name: PAWLGATE_CONTROL, value: {{ include "pawlgate.controlUrls" . | quote }}}
            {{- with .Values.control.env }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports: [{name: api, containerPort: 7401}]
          {{- include "pawlgate.probes" . | nindent 10 }}
          resources: {{ toJson .Values.control.resources }}
          volumeMounts:
            {{- include "pawlgate.mounts" (list . "control" true) | nindent 12 }}
            - {name: root, mountPath: /etc/pawlgate/root, readOnly: true}
      volumes:
        - name: root
          secret:
            secretName: {{ quote .Values.secrets.control }}
            items: [{key: root-secret, path: secret}]
            defaultMode: 288 # 0440
        {{- include "pawlgate.tlsVolumes" (list . "control" true) | indent 8 }}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources: {requests: {storage: {{ .Values.control.storage.size }}}}
        {{- with .Values.control.storage.className }}
        storageClassName: {{ quote . }}
        {{- end }}
---
# A name for each control node, by which the others and the enforcers reach it.
apiVersion: v1
kind: Service
metadata: {{- include "pawlgate.metadata" (list . "peers") | nindent 2 }}
spec:
  clusterIP: None
  # Founders, and a node that waits for `cluster add`, must be found before they are ready.
  publishNotReadyAddresses: true
  selector: {{- include "pawlgate.selector" $control | nindent 4 }}
  ports: [{name: api, port: 7401, targetPort: api}]
---
# For operators and the console.
apiVersion: v1
kind: Service
metadata: {{- include "pawlgate.metadata" $control | nindent 2 }}
spec:
  selector: {{- include "pawlgate.selector" $control | nindent 4 }}
  ports: [{name: api, port: 7401, targetPort: api}]
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "pawlgate.metadata" $control | nindent 2 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- include "pawlgate.selector" $control | nindent 6 }}
{{- end }}
