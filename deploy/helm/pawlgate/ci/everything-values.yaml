image: {repository: registry.example.com/pawlgate, tag: "1.0", pullSecrets: [registry]}
secrets: {upstreams: pawlgate-upstreams, metrics: pawlgate-metrics}
tls:
  issuerRef: {kind: ClusterIssuer, name: internal-ca}
  caConfigMap: authorities
monitoring:
  podMonitor: true
  labels: {release: prometheus}
control:
  replicas: 5
  storage: {className: fast}
  env: [{name: PAWLGATE_PUBLIC_URL, value: "https://pawlgate.example.com"}]
  nodeSelector: {pool: system}
  tolerations: [{key: system, operator: Exists}]
enforcer:
  env: [{name: PAWLGATE_MAX_CALLS, value: "2000"}]
  podAnnotations: {example.com/team: agents}
sidecarExample: {enabled: true, agentImage: "registry.example.com/agent:1"}
