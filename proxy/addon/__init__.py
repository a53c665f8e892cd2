"""Runs the proxy under stock mitmproxy, and makes certificates with its store. Nothing else imports mitmproxy."""
