"""Real processes under a seeded schedule of faults, and a checker for what was seen. See docs/testing.md."""
