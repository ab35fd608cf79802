"""`turnpike web`: pages rendered from Redis and the blobs, so they need no engine."""
