# What an agent on the bus may call. The first match wins, `!` denies, and whatever matches nothing needs approval:
# starting, stopping, deleting and draining, reading a session's events, inputs or files, and reading the ledger.
version: 1
rules:
  - "!claude::on-config-change"
  - "!codex::on-config-change"
  - "!pi::on-config-change"
  - "!opencode::on-config-change"
  - "!turnpike::on-config-change"
  # An agent must not approve its own calls, or another's.
  - "!claude::respond"
  - "!codex::respond"
  - "!pi::respond"
  - "!opencode::respond"
  - claude::status
  - claude::result
  - claude::sessions::list
  - codex::status
  - codex::result
  - codex::sessions::list
  - pi::status
  - pi::result
  - pi::sessions::list
  - opencode::status
  - opencode::result
  - opencode::sessions::list
