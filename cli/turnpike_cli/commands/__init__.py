"""One module for each subcommand, or each few that belong together."""
