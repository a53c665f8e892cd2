"""The lists of malicious packages that the operator supplies, as OSV records."""
