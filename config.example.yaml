# Copy this to config.yaml, and keep the keys that you change. The values that are set here are the defaults.
# docs/configuration.md explains the file, and lists every setting.

# Settings of this process. A variable or a flag outranks them.
engine_url: ws://127.0.0.1:49134
nats_url: nats://127.0.0.1:4222
redis_url: redis://127.0.0.1:6379
pool: default
slots: 4
agents: [claude, codex] # add pi or opencode once its CLI is installed; see docs/pi.md and docs/opencode.md
web_port: 49180 # of `turnpike web`; keep web_token out of any file that a handler's agents can read

# All that follows only seeds the engine's configuration worker, once. Later, change it there.

claude: # the id `claude-code`
  defaults:
    model: ""
    permission_mode: acceptEdits
    max_turns: 50
    cwd: "" # empty gives each session a workspace
    append_system_prompt: ""
    allowed_tools: []
    disallowed_tools: []
  approval_gate: false
  iii_context: true
  claude_executable: ""
  events_stream: agent::events
  raw_events_stream: claude::events

codex: # the id `codex`
  defaults:
    model: ""
    sandbox_mode: workspace-write
    approval_policy: never
    reasoning_effort: ""
    cwd: ""
    skip_git_repo_check: true
  iii_context: true
  codex_executable: ""
  base_url: ""
  events_stream: agent::events
  raw_events_stream: codex::events

pi: # the id `pi`
  defaults:
    model: ""
    thinking_level: medium
    cwd: ""
    tools: []
    agent_dir: ""
  iii_context: true
  events_stream: agent::events
  raw_events_stream: pi::events

opencode: # the id `opencode`
  defaults:
    model: ""
    cwd: ""
    agent: ""
  iii_context: true
  events_stream: agent::events
  raw_events_stream: opencode::events
  opencode_executable: ""

# Turnpike's own live settings, under the id `turnpike`. None is set by default.
#
# options: {settingSources: [project]}
# codex_config: {web_search: disabled}
# codex_prices: {"*": {input: 2, cached_input: 0.2, output: 10}}
# pools: {batch: {max_running: 20, max_queued: 1000, queue_seconds: 7200}}
# routes: [{cwd_prefix: /srv/builds, pool: batch}]
# max_duration_ms: 3600000
# max_session_cost_usd: 25
# prices: {"*": {input: 5, cached_input: 0.5, cache_write: 6.25, output: 25}}
# accounts: {research: {budget_usd: 500, per: month, max_running: 20}, "*": {budget_usd: 10, per: day}}
# gate: [codex, pi]
# on_input: wait
# input_timeout_ms: 604800000
