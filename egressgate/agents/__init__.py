"""What `egressgate agent` knows about coding agents: their profiles, their installs, their keys and their homes."""
