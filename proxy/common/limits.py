"""The limits that every client's connection is held to. Each is a setting of the same name."""

from msgspec import Struct


class ConnectionLimits(Struct, frozen=True):
    max_head: int
    max_client_hello: int
    head_timeout: float
    connect_timeout: float
    idle_timeout: float
    max_client_connections: int
    max_connections: int
