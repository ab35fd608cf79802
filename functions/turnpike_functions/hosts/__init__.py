"""Where programs run. Agents, their probes, `workspace.setup` and `check` are all started through a `Host`."""
