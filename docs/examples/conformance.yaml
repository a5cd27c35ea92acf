# yaml-language-server: $schema=../policy.schema.json
# Lets everything through to one server, as the MCP conformance suite needs.
identity:
  anonymous: {user: suite, tenant: local}
upstreams:
  reference: {mcp: "http://127.0.0.1:3000/mcp", pin: false}
tools:
  "*": {upstream: reference, effect: read, returns: trusted, poll: true}
resources:
  "*": {upstream: reference, returns: trusted}
prompts:
  "*": {upstream: reference, returns: trusted}
rules:
  - allow: {}
