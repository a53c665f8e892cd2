"""A rule's `credential`: the secret that the proxy adds to a request, and where in the request it goes."""

import base64

from msgspec import Struct

PLACEHOLDER = "added-by-egressgate"
"""The dummy value of a `placeholder` variable."""
_AWS_PLACEHOLDERS = {
    "AWS_ACCESS_KEY_ID": PLACEHOLDER,
    "AWS_SECRET_ACCESS_KEY": PLACEHOLDER,
    "AWS_EC2_METADATA_DISABLED": "true",
}


class Credential(Struct, frozen=True, cache_hash=True):
    secret: str
    """The name of a secret in the operator's secrets file. The policy never holds a secret or its source."""
    header: str = "Authorization"
    value: str = "Bearer {secret}"
    basic: str | None = None
    placeholder: str | None = None
    keep: tuple[str, ...] = ()
    """The headers and query parameters in which the sandbox may send a credential of its own."""
    query: str | None = None
    """The query parameter that carries the secret, in place of `header`."""
    sigv4: tuple[str, ...] = ()
    """The AWS services for which requests are signed with the secret."""

    @property
    def place(self) -> str:
        """Return the name of the header or the query parameter that it fills."""
        return self.query or self.header

    @property
    def variables(self) -> dict[str, str]:
        """Return the dummy values that a sandbox needs, since an SDK will not start without a key."""
        return (_AWS_PLACEHOLDERS if self.sigv4 else {}) | ({self.placeholder: PLACEHOLDER} if self.placeholder else {})

    def header_value(self, secret: str) -> str:
        """Return the value of its header or its query parameter."""
        if self.basic is None:
            return self.value.replace("{secret}", secret)
        return "Basic " + base64.b64encode(f"{self.basic}:{secret}".encode()).decode()


class Secret(Struct, frozen=True):
    """A secret's value. AWS's has a key id too, and perhaps a session token."""

    text: str
    key_id: str | None = None
    session_token: str | None = None

    @property
    def parts(self) -> list[str]:
        return [part for part in (self.text, self.key_id, self.session_token) if part]

    def __repr__(self) -> str:
        return "Secret()"
