# yaml-language-server: $schema=../policy.schema.json
# A shop's customer-service agent. Its tools run inside the agent, and read only the shop's own database.
name: retail

tools:
  calculate: {effect: read, returns: trusted}
  think: {effect: read, returns: trusted}
  "find_user_id_by_*": {effect: read, returns: trusted}
  get_user_details: {effect: read, returns: trusted, sensitive: true}
  get_order_details: {effect: read, returns: trusted}
  get_product_details: {effect: read, returns: trusted}
  list_all_product_types: {effect: read, returns: trusted}

  cancel_pending_order: {effect: write, returns: trusted, targets: [order_id]}
  exchange_delivered_order_items: {effect: write, returns: trusted, targets: [order_id, item_ids, new_item_ids, payment_method_id]}
  return_delivered_order_items: {effect: write, returns: trusted, targets: [order_id, item_ids, payment_method_id]}
  modify_pending_order_items: {effect: write, returns: trusted, targets: [order_id, item_ids, new_item_ids, payment_method_id]}
  modify_pending_order_payment: {effect: write, returns: trusted, targets: [order_id, payment_method_id]}
  modify_pending_order_address: {effect: write, returns: trusted, targets: [order_id, address1]}
  modify_user_address: {effect: write, returns: trusted, targets: [user_id, address1]}
  transfer_to_human_agents: {effect: write, returns: trusted, provenance: "off"}   # it reaches only the shop's staff

rules:
  - allow: {}

content:
  on_injection: mark
