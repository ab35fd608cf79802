"""Everything that runs Turnpike on one machine: local servers, a stand-in bus and a scripted model."""
