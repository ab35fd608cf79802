"""What `turnpike doctor` looks at. Each check reports findings, and changes nothing."""
