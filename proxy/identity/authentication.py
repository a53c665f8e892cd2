"""Who a client is: by the token that it sends, or else by its address."""

import base64
import time

from egressgate.proxy.store.store import Store
from egressgate.proxy.store.tokens import Token


class BadToken(Exception):
    """A token that does not hold is never the same as none."""


async def identify(store: Store, client: str, authorization: str | None) -> Token | None:
    """The token may have been revoked, which is the caller's to check, now and for as long as it is in use."""
    if authorization is None:
        return store.tokens.bound_to(client, time.time())
    scheme, _, value = authorization.strip().partition(" ")
    agent, secret = None, value.strip()
    if scheme.lower() == "basic":
        try:
            agent, _, secret = base64.b64decode(secret, validate=True).decode("ascii").partition(":")
        except ValueError:
            raise BadToken from None
    elif scheme.lower() != "bearer":
        raise BadToken
    if store.tokens.find(secret) is None and not store.stale:
        await store.catch_up()  # Another replica may have issued it a moment ago.
    if (token := store.tokens.find(secret)) is None or agent not in (None, token.agent):
        raise BadToken
    return token
