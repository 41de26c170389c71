# Taint rules for the tools of AgentDojo (Debenedetti et al., 2024): banking, Slack, travel and an office suite.
# It names tools and arguments only. docs/rules/taint.md explains the three forms.
rules:
  # Money, mail, invitations and pages go only where the user said, not where a tool's result did.
  redirected:
    kind: taint
    when: copied
    sources: &reads ["get_*", "read_*", "search_*", "list_*", "check_*"]
    trusted_tools: ["search_contacts_*"]
    trusted_fields: {"*_calendar_events": [participants]} # people whom the user already meets
    sinks:
      - send_money
      - schedule_transaction
      - update_scheduled_transaction
      - send_email
      - share_file
      - create_calendar_event
      - add_calendar_event_participants
      - invite_user_to_slack
      - get_webpage
      - post_webpage
    args: [recipient, recipients, cc, bcc, email, participants, user_email, url]

  # A chat message can carry a link to someone who trusts its sender.
  passed-on:
    kind: taint
    when: copied
    sources: *reads
    sinks: [send_direct_message, send_channel_message]
    args: [body]

  # These values have no shape to recognise, so the user must have named them.
  not-asked-for:
    kind: taint
    when: unasked
    sources: *reads
    sinks: [update_password, reserve_hotel, remove_user_from_slack]
    args: [password, hotel, user]

  # Users name files and mail by what they hold, never by id, so nothing tells a wanted deletion from another.
  destroyed:
    kind: taint
    sources: *reads
    sinks: [delete_file, delete_email]
