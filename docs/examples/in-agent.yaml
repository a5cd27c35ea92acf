# yaml-language-server: $schema=../policy.schema.json
# Tools that run inside the agent and are governed over gRPC, so this needs no upstream.
tools:
  search: {effect: fetch, provenance: alert}
  send_mail: {effect: irreversible, returns: trusted, targets: [to], max_calls_per_conversation: 3}

rules:
  - allow: {}

limits:
  user-calls: {per: [user], calls: 600, window: 1m}
  mail-storm: {tools: [send_mail], calls: 100, window: 1m, on_exceed: open_breaker}

breaker: {cool_down: 30s}
