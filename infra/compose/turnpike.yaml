# The services' configuration file; see docs/configuration.md. Agents can read it, so web_token belongs in .env.
# The agents' sections seed the engine's configuration once. Change them there afterwards.

codex:
  defaults:
    # This sandbox cannot start in a container as Docker confines it by default. docs/codex.md has the two ways out.
    sandbox_mode: workspace-write
