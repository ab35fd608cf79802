"""`turnpike batch`: a file's rows become jobs, and each try at a job is a session with one turn."""
