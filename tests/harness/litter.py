"""What an agent may leave in a directory, as shell commands."""

# 1,100 levels are more than Python may recurse, and their path is longer than the system takes.
AWKWARD_TREE = "mkdir -p closed/inner $(printf 'deep/%.0s' $(seq 1100)); chmod 0 closed"
MANY_FILES = "mkdir many; (cd many; seq 30000 | xargs touch)"
