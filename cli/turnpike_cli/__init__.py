"""The `turnpike` command."""
