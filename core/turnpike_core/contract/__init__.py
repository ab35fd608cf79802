"""What callers see: requests, replies, records, frames and configuration. Nothing here does I/O."""
