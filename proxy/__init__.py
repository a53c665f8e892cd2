"""The gateway. `server.py` shows how its parts fit together."""
