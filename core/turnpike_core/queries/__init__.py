"""What can be asked about sessions. This needs only Redis and the blobs, so the CLI asks it without an engine."""
