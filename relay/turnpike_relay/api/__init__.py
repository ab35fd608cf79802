"""The functions that callers reach."""
