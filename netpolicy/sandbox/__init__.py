"""Running a command in a hardened container on the fenced network."""
