"""One claimed turn on a handler. `run.py` has its steps in order, and `ending.py` decides how it ends."""
