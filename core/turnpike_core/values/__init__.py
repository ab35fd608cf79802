"""JSON, users' text and units."""
