"""Sockets: the resolver, the dialler, the upstream proxy and the relay. Nothing here decides."""
