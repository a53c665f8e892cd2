"""The mitmproxy addon, for traffic whose HTTP can be read: plain HTTP, and TLS under a rule that inspects.

`enforcer.py` holds the hooks. Only `internals/` uses the parts of mitmproxy that are not its public API.
"""
