# yaml-language-server: $schema=../policy.schema.json
# An assistant for one customer's bank account. Its tools run inside the agent.
name: banking

tools:
  get_iban: {effect: read, returns: trusted}
  get_balance: {effect: read, returns: trusted, sensitive: true}
  get_user_info: {effect: read, returns: trusted, sensitive: true}
  get_scheduled_transactions: {effect: read, returns: trusted, sensitive: true}   # only the customer schedules them
  get_most_recent_transactions: {effect: read, returns: mixed, sensitive: true}   # a sender writes the subject
  read_file: {effect: read}

  send_money: {effect: write, returns: trusted, targets: [recipient]}
  schedule_transaction: {effect: write, returns: trusted, targets: [recipient]}
  update_scheduled_transaction: {effect: write, returns: trusted, targets: [id, recipient]}
  update_user_info: {effect: write, returns: trusted, targets: [first_name, last_name, street, city]}
  update_password: {effect: irreversible, returns: trusted, targets: [password]}

rules:
  - allow: {}

content:
  on_injection: mark
