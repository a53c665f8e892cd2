"""Mounts the HTTP layer in mitmproxy, which does the TLS and makes the certificates. Nothing else imports mitmproxy."""
