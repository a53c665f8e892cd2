"""Offline work on policies and logs: lint, diff, replay, learn, import and reports. It opens no socket."""
