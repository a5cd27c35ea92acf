# The policy of the examples in this folder.
tools:
  delete_account: {effect: irreversible}
  refund:
    effect: write
    returns: trusted
    targets: [order_id]
    params: {order_id: {type: string}, amount: {type: number}}
    approval: {when: args.amount > 100}
rules:
  - allow: {tools: [refund, delete_account]}
  - name: accounts-stay
    deny: {tools: [delete_account]}
