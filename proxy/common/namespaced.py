"""The addresses by which sandboxes with no network of their own are known, in tokens and in records."""

from ipaddress import IPv6Network

NAMESPACED_CLIENTS = IPv6Network("100::/64")
"""Packets to this prefix are discarded (RFC 6666), so no real client can connect from it."""
