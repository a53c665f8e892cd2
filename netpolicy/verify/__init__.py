"""Proving containment from inside a sandbox, with probes that aim only at canaries of our own."""
