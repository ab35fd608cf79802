"""A process's settings, and the file that they may come from."""
