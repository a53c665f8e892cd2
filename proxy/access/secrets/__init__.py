"""Where the secrets that rules add come from."""
