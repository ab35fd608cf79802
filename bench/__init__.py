"""Turnpike against what it replaces and what it is built on. docs/performance.md has the method and the figures."""
