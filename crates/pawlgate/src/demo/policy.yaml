name: support

upstreams:
  shop:
    mcp: SHOP_URL

tools:
  attachment.read:
    upstream: shop
    effect: read
  order.query:
    upstream: shop
    effect: read
    returns: trusted
  order.refund:
    upstream: shop
    effect: irreversible
    returns: trusted
    targets: [order_id]
    allow_params: [order_id, amount]
    params:
      amount: {type: number, exclusiveMinimum: 0, maximum: 500}
    max_calls_per_conversation: 3
    idempotency: {key: [order_id]}
    approval: {when: args.amount > 200, by: finance}

rules:
  - name: support-staff
    allow: {tools: [attachment.read, "order.*"], roles: [support]}

provenance: refuse

content:
  on_injection: mark    # by default the passage would be withheld, and the agent would never read it

limits:
  refund-total: {tools: [order.refund], per: [user], sum: args.amount, max: 500, window: 24h}

conversation:
  max_calls: 30
  max_refusals: 10

approvals:
  hold: 300ms
