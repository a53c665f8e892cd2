"""Putting a rule's secrets into a request, in place of the sandbox's own credentials."""

import hashlib
from collections.abc import Iterable, Iterator
from urllib.parse import quote

from msgspec.structs import replace

from egressgate.proxy.http.filters.base import Filter, Wait
from egressgate.proxy.http.filters.bodies import HeldBody, refusing_unreadable
from egressgate.proxy.http.filters.permit import RequestPermit
from egressgate.proxy.http.messages import END, End, Headers, RequestHead, RequestPart, ResponseHead, ResponsePart
from egressgate.proxy.policy.aws_requests import Signing, Unsignable, signing_of
from egressgate.proxy.policy.credentials import Credential
from egressgate.proxy.policy.decision import Reason
from egressgate.proxy.policy.stripping import stripper_for

_EMPTY = hashlib.sha256().hexdigest()


class AddCredentials(Filter):
    __slots__ = ("_added", "_credentials", "_permit", "_stripper")

    def __init__(self, permit: RequestPermit, credentials: tuple[Credential, ...]) -> None:
        self._permit, self._credentials, self._stripper = permit, credentials, stripper_for(*credentials)
        self._added: list[Credential] = []

    def request(self, part: RequestPart) -> Iterable[RequestPart | Wait]:
        if isinstance(part, RequestHead):
            return (self._with_secrets(part),)
        if isinstance(part, End) and part.trailers:
            return (End(self._stripper.headers(part.trailers)),)
        return (part,)

    def response(self, part: ResponsePart) -> Iterable[ResponsePart]:
        if isinstance(part, ResponseHead) and part.status == 401:
            for credential in self._added:
                self._permit.secret_rejected(credential.secret)
        return (part,)

    def _with_secrets(self, head: RequestHead) -> RequestHead:
        fields, target = self._stripper.headers(head.headers.fields), self._stripper.target(head.target)
        self._added = [each for each in self._credentials if self._stripper.adds_secret(each, fields, target)]
        for credential in self._added:
            value = credential.header_value(self._permit.secrets[credential.secret].text)
            if credential.query:
                # An origin ends the query at a fragment, and might then show the rest where nothing redacts it.
                target = target.partition("#")[0]
                target += f"{'&' if '?' in target else '?'}{credential.query}={quote(value, safe='')}"
            elif not credential.sigv4:
                fields.append((credential.header, value))
        pool_key = (self._credentials, *self._permit.secrets.values())
        return replace(head, target=target, headers=self._end_to_end(Headers(fields)), pool_key=pool_key)

    def _end_to_end(self, headers: Headers) -> Headers:
        """The next hop drops a header that Connection names, so a client could have a secret taken off again."""
        named, added = headers.words("connection"), [each.header.lower() for each in self._added]
        if (rest := [name for name in named if name not in added]) == named:
            return headers
        return headers.replacing("Connection", ", ".join(rest)) if rest else headers.without(("connection",))


class SignAgain(AddCredentials):
    """Signs with the real keys what the sandbox signed with dummy ones. A body is held only if it has no digest."""

    __slots__ = ("_credential", "_held")

    def __init__(self, permit: RequestPermit, credentials: tuple[Credential, ...]) -> None:
        super().__init__(permit, credentials)
        self._credential = next(each for each in credentials if each.sigv4)
        self._held: tuple[RequestHead, Signing, HeldBody] | None = None

    def request(self, part: RequestPart) -> Iterable[RequestPart | Wait]:
        if not isinstance(part, RequestHead):
            return self._hold(part) if self._held else super().request(part)
        try:
            signing = signing_of(part.for_rules(), self._credential.sigv4)
        except Unsignable as error:  # The gate has looked, but another addon may have changed it since.
            raise self._permit.refuse(Reason.UNSAFE_FOR_CREDENTIAL, f"It cannot be signed: {error}.") from None
        head = self._with_secrets(part)
        if signing.digest or not head.has_body:
            return (self._signed(head, signing, signing.digest or _EMPTY),)
        with refusing_unreadable(self._permit):
            self._held = head, signing, HeldBody(self._permit, head, decodes=False)
        return ()

    def _hold(self, part: bytes | End) -> Iterator[RequestPart | Wait]:
        assert self._held
        head, signing, held = self._held
        if isinstance(part, bytes):
            with refusing_unreadable(self._permit):
                yield from held.add(part)
        else:
            head = head.for_body(body := held.take())
            yield from (self._signed(head, signing, hashlib.sha256(body).hexdigest()), body, END)

    def _signed(self, head: RequestHead, signing: Signing, digest: str) -> RequestHead:
        from egressgate.proxy.content import sigv4

        fields, secret = head.headers.without(sigv4.REPLACED).fields, self._permit.secrets[self._credential.secret]
        signature = sigv4.sign(head.method, head.target, fields, signing, digest, secret)
        return replace(head, headers=Headers([*fields, *signature]))
