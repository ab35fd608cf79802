"""What connections share: certificates, addresses, and the services' HTTP port."""
