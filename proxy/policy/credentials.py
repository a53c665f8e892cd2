"""A rule's `credential`: the secret that the proxy adds to a request, and the header that carries it."""

import base64

from msgspec import Struct

PLACEHOLDER = "added-by-egressgate"
"""The dummy value of a `placeholder` variable."""


class Credential(Struct, frozen=True):
    secret: str
    """The name of a secret in the operator's secrets file. The policy never holds a secret or its source."""
    header: str = "Authorization"
    value: str = "Bearer {secret}"
    basic: str | None = None
    placeholder: str | None = None
    keep: tuple[str, ...] = ()
    """The headers and query parameters in which the sandbox may send a credential of its own."""

    def header_value(self, secret: str) -> str:
        if self.basic is None:
            return self.value.replace("{secret}", secret)
        return "Basic " + base64.b64encode(f"{self.basic}:{secret}".encode()).decode()
