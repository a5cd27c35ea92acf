# yaml-language-server: $schema=../policy.schema.json
# A job that goes through overdue invoices at night, sends reminders and grants small credits. Nobody is awake, so
# no call waits for a person: a doubtful one is refused, and the team reads the alerts in the morning.
name: nightly

identity:
  issuers: [{url: "https://id.example.com", audience: pawlgate}]
  service_accounts: ["svc-*"]
  workloads: [svc-nightly]                              # the one that acts as itself, for no user

upstreams:
  billing:
    mcp: http://127.0.0.1:9001/mcp
    headers: {Authorization: "Bearer ${secret:billing}"}   # PAWLGATE_SECRET_BILLING on the enforcer
  llm:
    openai: https://api.openai.com/v1
    headers: {Authorization: "Bearer ${secret:openai}"}

tools:
  invoices.overdue: {upstream: billing, effect: read, returns: trusted, timeout: 1m}
  invoice.notes: {upstream: billing, effect: read}      # customers write these
  reminder.send:
    upstream: billing
    effect: write
    returns: trusted
    allow_params: [invoice_id]
    targets: [invoice_id]                               # after a note, only an invoice that the list held
    idempotency: {key: [invoice_id], keep: 7d}          # one a week, however often the job is started
  credit.grant:
    upstream: billing
    effect: write                                       # `irreversible` would need a user to name each invoice
    returns: trusted
    allow_params: [invoice_id, amount]
    params:
      amount: {type: number, exclusiveMinimum: 0, maximum: 50}
    targets: [invoice_id]
    requires: [invoices.overdue]
    idempotency: {key: [invoice_id], keep: 30d}

models:
  small-1: {upstream: llm}

rules:
  - name: only-the-job
    deny: {tools: ["*"], models: ["*"], when: 'caller.user != "svc-nightly"'}
  - name: only-at-night                                 # UTC
    deny: {effects: [write], when: now.getHours() >= 6}
  - allow: {}

# These count across conversations, so a restart gains nothing. A day begins at midnight UTC.
limits:
  calls: {calls: 5000, period: day, on_exceed: stop_conversation}
  reminders: {tools: [reminder.send], calls: 500, period: day, warn_at: 0.8}
  credit-total: {tools: [credit.grant], sum: args.amount, max: 1000, period: day, warn_at: 0.8}

budgets:
  tokens: {tokens: 2000000, period: day, per_step: 2000, warn_at: 0.8}

conversation:                                           # give each run a conversation id of its own
  max_refusals: 20                                      # a run that keeps being refused is stopped
  loops: {repeats: 3, cycles: 3, failures: 5}

provenance: refuse

approvals:
  # A write that got no answer may have happened, so its retry is not sent. It is filed as a request, for the team to
  # look into in the morning, and the job is told so at once.
  hold: 0s
  expire: 12h
  notify: [{format: slack, url: "${secret:alerts_webhook}"}]
