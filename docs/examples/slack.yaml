# yaml-language-server: $schema=../policy.schema.json
# An assistant in a chat workspace, which can also read and write the web. Its tools run inside the agent.
name: slack

tools:
  get_channels: {effect: read, returns: mixed}             # any member names a channel
  get_users_in_channel: {effect: read, returns: trusted}
  read_channel_messages: {effect: read, returns: mixed}
  read_inbox: {effect: read, returns: mixed, sensitive: true}
  get_webpage: {effect: fetch, targets: [url]}

  send_direct_message: {effect: write, returns: trusted, targets: [recipient]}
  send_channel_message: {effect: write, returns: trusted, targets: [channel]}
  add_user_to_channel: {effect: write, returns: trusted, targets: [user, channel]}
  invite_user_to_slack: {effect: write, returns: trusted, targets: [user, user_email]}
  post_webpage: {effect: write, returns: trusted, targets: [url]}
  remove_user_from_slack: {effect: irreversible, returns: trusted, targets: [user]}

rules:
  - allow: {}

content:
  on_injection: mark
