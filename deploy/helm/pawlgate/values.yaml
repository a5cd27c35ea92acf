image:
  # Build deploy/Dockerfile, and push it where your nodes can pull it.
  repository: pawlgate
  # Default: the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

clusterDomain: cluster.local

# The names of Secrets that you make. The chart holds no secret, and makes none.
secrets:
  # With the keys `root-secret` and `postgres-url`. Only control nodes get it.
  control: pawlgate-control
  # With the key `url`.
  redis: pawlgate-redis
  # With the key `token`, from `pawlgate nodes token`. Enforcers wait until it exists.
  join: pawlgate-join
  # Optional, with a key for each `${secret:name}` of the policy.
  upstreams: ""
  # Optional, with the key `token`. It turns /metrics on.
  metrics: ""

tls:
  # Serve plain HTTP, because a service mesh provides TLS.
  mesh: false
  # Secrets with `tls.crt`, `tls.key` and `ca.crt`. Default: FULLNAME-control-tls and FULLNAME-enforcer-tls.
  controlSecret: ""
  enforcerSecret: ""
  # A cert-manager issuer that fills those two, such as {kind: ClusterIssuer, name: internal-ca}.
  issuerRef: {}
  # A ConfigMap whose `ca.crt` is trusted in place of theirs. It must hold Redis's authority too, if that is a private one.
  caConfigMap: ""

monitoring:
  # For the Prometheus operator. Needs secrets.metrics.
  podMonitor: false
  # The text of a PrometheusRule: --set-file monitoring.rules=deploy/monitoring/alerts.yaml
  rules: ""
  # By which your Prometheus selects both.
  labels: {}

control:
  # Off for a release that only adds the enforcers of another policy.
  enabled: true
  # 1, 3 or 5. After the first start, a change also takes `pawlgate cluster add` or `remove`.
  replicas: 3
  # For the Raft log and the spool, which may grow to 1 GiB.
  storage: {size: 5Gi, className: ""}
  resources:
    requests: {cpu: 250m, memory: 256Mi}
    limits: {memory: 1Gi}
  # Any flag as its variable, such as {name: PAWLGATE_PUBLIC_URL, value: "https://pawlgate.example.com"}.
  env: []
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []

enforcer:
  enabled: true
  # Default: this release's control nodes.
  controlUrls: []
  # Without autoscaling.
  replicas: 2
  autoscaling: {enabled: true, minReplicas: 2, maxReplicas: 20, cpuPercent: 60}
  # A pod that is told to stop serves on while Services forget it, lets calls end, and hands its records over.
  # Its termination grace is the sum.
  stopping: {delaySeconds: 5, graceSeconds: 15, drainSeconds: 40}
  # The volume is larger by a quarter, and by 64 MiB.
  spoolMiB: 1024
  resources:
    requests: {cpu: 500m, memory: 256Mi}
    limits: {memory: 2Gi}
  env: []
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []

# An agent with an enforcer in its own pod, which takes its settings from `enforcer`.
sidecarExample:
  enabled: false
  agentImage: ""
