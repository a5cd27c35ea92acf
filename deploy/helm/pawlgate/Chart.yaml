apiVersion: v2
name: pawlgate
description: Decides, before it happens, whether an AI agent's tool call may happen
type: application
version: 0.1.0
appVersion: "0.1.0"
# For sidecar containers.
kubeVersion: ">=1.29.0-0"
