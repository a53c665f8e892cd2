"""Working out which agent a client is."""
