"""Containment: a Docker network and firewall rules that leave sandboxes no way out but the proxy.

There are two layers. The internal network alone blocks the outside and DNS. Drop-only rules on its bridge also block
other sandboxes and the host. `verify` proves both.
"""
