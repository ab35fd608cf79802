"""Floods of calls that are each within the limits, and what they cost a relay. `python -m tests.floods` runs all."""
