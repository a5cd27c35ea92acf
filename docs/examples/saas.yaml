# yaml-language-server: $schema=../policy.schema.json
# The assistant of a SaaS with three plans. The plan is the claim `plan` of the caller's token, so an upgrade needs no
# change here, and what the tenant has spent carries over.
#
#               tools                 calls a month   mails a day   models         tokens a month
#   free        search and read       1,000                         small          200,000
#   team        and write and mail    50,000          200           small, large   10 million
#   enterprise  and export            by contract     5,000         small, large   by contract
#
# An enterprise's tokens carry its contract as the numbers `monthly_calls` and `monthly_tokens`, or are refused.
name: saas

identity:
  issuers: [{url: "https://id.example.com", audience: pawlgate}]
  claims: {tenant: org_id}

upstreams:
  app:
    mcp: http://127.0.0.1:9001/mcp
    headers: {Authorization: "Bearer ${secret:app}"}    # PAWLGATE_SECRET_APP on the enforcer
  llm:
    openai: https://api.openai.com/v1
    headers: {Authorization: "Bearer ${secret:openai}"}

tools:                                                  # the tenant comes from the token, never from the model
  docs.search: {upstream: app, effect: read, returns: mixed, set_args: &tenant {tenant_id: "{caller.tenant}"}}
  docs.read: {upstream: app, effect: read, set_args: *tenant}
  docs.write: {upstream: app, effect: write, returns: trusted, targets: [id], set_args: *tenant}
  mail.send: {upstream: app, effect: irreversible, returns: trusted, targets: [to], set_args: *tenant}
  workspace.export: {upstream: app, effect: read, returns: mixed, timeout: 2m, set_args: *tenant}

models:                                                 # weights follow prices, so that a budget stands for money
  small-1: {upstream: llm, weights: {output: 4}}
  large-1: {upstream: llm, weights: {input: 5, output: 20}, downgrade_to: small-1}

rules:                                                  # a model is shown only the tools of its caller's plan
  - name: every-plan
    allow: {tools: [docs.search, docs.read]}
  - name: paid-plans
    allow: {tools: [docs.write, mail.send], when: 'caller.claims.plan in ["team", "enterprise"]'}
  - name: enterprise-admins
    allow: {tools: [workspace.export], roles: [admin], when: 'caller.claims.plan == "enterprise"'}
  - name: large-model-is-paid
    deny: {models: [large-1], when: 'caller.claims.plan == "free"'}
  - name: unknown-plan                                  # a token with no plan is refused too
    deny: {tools: ["*"], models: ["*"], when: '!(caller.claims.plan in ["free", "team", "enterprise"])'}

limits:
  monthly-calls:
    per: [tenant]
    calls: 'caller.claims.plan == "enterprise" ? caller.claims.monthly_calls : {"free": 1000, "team": 50000}[caller.claims.plan]'
    period: month
    warn_at: 0.8
  daily-mails:
    tools: [mail.send]
    per: [tenant]
    calls: 'caller.claims.plan == "enterprise" ? 5000 : 200'
    period: day
  user-calls: {per: [user], calls: 300, window: 1m}     # so that one user's runaway agent is slow to drain the tenant
  app-capacity:                                         # under load, dearer plans go first
    concurrent: 200
    queue: {priority: '{"free": 0, "team": 1, "enterprise": 2}[caller.claims.plan]'}

budgets:
  monthly-tokens:
    per: [tenant]
    tokens: 'caller.claims.plan == "enterprise" ? caller.claims.monthly_tokens : {"free": 200000, "team": 10000000}[caller.claims.plan]'
    period: month
    per_step: 'caller.claims.plan == "free" ? 1000 : 8000'
    on_exceed: downgrade_model                          # the last fifth is spent on small-1
    warn_at: 0.8

# Customers write the documents. After one is read, a write or a mail to a target that only its text named is refused:
# your operators cannot judge such a call for a customer.
provenance: refuse
