# yaml-language-server: $schema=../policy.schema.json
# A support agent that may look orders up and refund them, within bounds.
name: support

upstreams:
  shop:
    mcp: http://127.0.0.1:9001/mcp
    headers: {Authorization: "Bearer ${secret:shop}"}   # PAWLGATE_SECRET_SHOP on the enforcer

tools:
  attachment.read:
    upstream: shop
    effect: read
  order.query:
    upstream: shop
    effect: read
    returns: trusted
    action: order:read
    resource: order/{args.region}/{caller.tenant}/{args.order_id}
    allow_params: [region, order_id]
    set_args: {tenant_id: "{caller.tenant}"}            # the model neither sees nor chooses it
  order.refund:
    upstream: shop
    effect: irreversible
    returns: trusted
    action: order:refund
    resource: order/{args.region}/{caller.tenant}/{args.order_id}
    allow_params: [region, order_id, amount]
    set_args: {tenant_id: "{caller.tenant}"}
    params:
      amount: {type: number, exclusiveMinimum: 0, maximum: 5000}
    targets: [order_id]                                 # after an attachment, only an order that the user named
    requires: [{tool: order.query, same: [order_id]}]
    idempotency: {key: [order_id]}
    max_calls_per_conversation: 3

rules:
  - name: support-staff
    allow: {actions: ["order:*"], resources: ["order/{caller.claims.region}/{caller.tenant}/*"], roles: [support]}
  - allow: {tools: [attachment.read]}
  - name: large-refunds-need-a-lead
    deny: {tools: [order.refund], when: 'args.amount > 500 && !("lead" in caller.roles)'}

limits:                                                 # a caller can pick a fresh conversation, but not a fresh user
  client-rate: {per: [client], rate: 50/s, burst: 100}
  user-calls: {per: [user], calls: 600, window: 1m}
  refund-total: {tools: [order.refund], per: [user], sum: args.amount, max: 2000, window: 24h}

conversation:
  max_calls: 30
  max_refusals: 10
