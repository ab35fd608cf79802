"""The handler: claims turns and runs the agents."""
