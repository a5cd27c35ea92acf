secrets: {join: billing-join}
tls: {enforcerSecret: billing-tls}
control: {enabled: false}
enforcer:
  controlUrls: ["https://control-0.example.com:7401", "https://control-1.example.com:7401"]
sidecarExample: {enabled: true, agentImage: "registry.example.com/agent:1"}
