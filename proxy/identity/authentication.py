"""Who a client is: by the token that it sends, or else by its address."""

import base64
import re
import time

from egressgate.proxy.store.store import Store
from egressgate.proxy.store.tokens import Token

_LABEL = re.compile(r"[A-Za-z0-9]{1,16}")


class BadToken(Exception):
    """A token that does not hold is never the same as none."""


async def identify(store: Store, client: str, authorization: str | None) -> tuple[Token | None, str | None]:
    """Return the client's token, and the label that it put after it, as in TOKEN.LABEL.

    The token may have been revoked, which is the caller's to check, now and for as long as it is in use.
    A label only tells apart the records of one token's commands.
    """
    if authorization is None:
        return store.tokens.bound_to(client, time.time()), None
    scheme, _, value = authorization.strip().partition(" ")
    agent, secret = None, value.strip()
    if scheme.lower() == "basic":
        try:
            agent, _, secret = base64.b64decode(secret, validate=True).decode("ascii").partition(":")
        except ValueError:
            raise BadToken from None
    elif scheme.lower() != "bearer":
        raise BadToken
    secret, dot, label = secret.partition(".")
    if dot and not _LABEL.fullmatch(label):
        raise BadToken
    if store.tokens.find(secret) is None and not store.stale:
        await store.catch_up()  # Another replica may have issued it a moment ago.
    if (token := store.tokens.find(secret)) is None or agent not in (None, token.agent):
        raise BadToken
    return token, label or None
