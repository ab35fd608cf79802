"""The ways in which feeds reach the bus."""
