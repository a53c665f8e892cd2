"""Containment: a Docker network and firewall rules that leave sandboxes no way out but the proxy.

Two layers. An internal network alone blocks the outside and DNS. Drop-only rules on its bridge also block
siblings and the host. `verify` proves both.
"""
