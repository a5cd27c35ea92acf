upstreams:
  # Nothing is sent to it: the tests only reserve and settle.
  llm: {openai: "http://127.0.0.1:31499/v1"}
models:
  large: {upstream: llm}
budgets:
  each: {per: [conversation], tokens: 1000}
tools:
  lookup: {effect: read, returns: trusted, poll: true}
  web.get: {effect: read}
  web.strict: {effect: read, content: {on_injection: refuse}}
  customer: {effect: read, returns: trusted, content: {redact: [{path: ssn}]}}
  forbidden: {effect: write, returns: trusted}
  refund: {effect: write, returns: trusted, approval: true}
  charge: {effect: write, returns: trusted, idempotency: {key: [value]}}
  ship: {effect: write, returns: trusted, requires: [lookup]}
  mail: {effect: write, returns: trusted, targets: [to], provenance: refuse}
  mine: {effect: read, returns: trusted, set_args: {value: "{caller.user}"}}
rules:
  - allow: {}
  - name: never
    deny: {tools: [forbidden]}
content:
  redact: [{name: employee_id, pattern: 'EMP-\d{6}'}]
approvals: {hold: 200ms}
