"""Tasks, threads, child processes and directory trees, handled so that no fault or cancellation is lost."""
