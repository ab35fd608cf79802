"""What callers see: requests, replies, records, frames and configuration."""
