"""Floods of calls that are each within the limits, and what they cost a relay. `make floods` runs all."""
