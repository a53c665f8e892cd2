"""The back end that runs a sandbox in a hardened container, on the fenced network."""
