secrets: {metrics: pawlgate-metrics}
tls: {mesh: true}
monitoring: {podMonitor: true}
control: {replicas: 1}
enforcer:
  autoscaling: {enabled: false}
