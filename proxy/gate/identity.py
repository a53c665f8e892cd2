"""Who a client is: by the token that it sends, or else by its address."""

import base64
import time

from proxy.store.tokens import Token, Tokens


class BadToken(Exception):
    """A token that does not hold is never the same as none."""


def identify(tokens: Tokens, client: str, authorization: str | None) -> Token | None:
    """The token may have been revoked, which is the caller's to check, now and for as long as it is in use."""
    if authorization is None:
        return tokens.bound_to(client, time.time())
    scheme, _, value = authorization.strip().partition(" ")
    agent, secret = None, value.strip()
    if scheme.lower() == "basic":
        try:
            agent, _, secret = base64.b64decode(secret, validate=True).decode("ascii").partition(":")
        except ValueError:
            raise BadToken from None
    elif scheme.lower() != "bearer":
        raise BadToken
    if (token := tokens.find(secret)) is None or agent not in (None, token.agent):
        raise BadToken
    return token
