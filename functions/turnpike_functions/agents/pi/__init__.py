"""The driver of pi, which runs in its RPC mode."""
