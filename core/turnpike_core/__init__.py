"""What the relay and the handlers share: the contract, the store, the broker, settings and errors."""
