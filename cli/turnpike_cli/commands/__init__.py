"""Each module here has one subcommand, or a few that belong together."""
