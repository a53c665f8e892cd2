"""The host's folders in a sandbox: what may be shared, and what in them stays out of reach."""
