"""Where programs run. Agents, their probes and `workspace.setup` are all started through a `Host`."""
