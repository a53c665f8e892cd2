"""Reading a policy from its YAML files."""
