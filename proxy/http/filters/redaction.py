"""Keeping a rule's secret out of a response, in case the origin echoes it: its heads, its body and its trailers."""

import asyncio
import re
from functools import lru_cache

from egressgate.proxy.content.errors import Unreadable
from egressgate.proxy.content.masking import BlockMasker, Masker, RpcMasker, WebSocketMasker, masked
from egressgate.proxy.content.secret_search import SecretSearch
from egressgate.proxy.content.streams import PIECE
from egressgate.proxy.gate.request_permit import RequestPermit
from egressgate.proxy.http.filters.base import (
    EVENT_STREAM,
    QUICK_SIZE,
    Filter,
    accept_only_known_codings,
    decoded,
    decompress,
    is_encoded,
    media_type,
    read_whole,
    sent,
    whole_decoder_of,
)
from egressgate.proxy.http.filters.streaming import (
    MESSAGE_CODINGS,
    ReleaseTimer,
    accept_only_known_message_codings,
    decompress_messages,
    is_rpc,
)
from egressgate.proxy.http.messages import Body, Fields, Headers, Request, Response, body_of
from egressgate.proxy.policy.content_rules import McpRule
from egressgate.proxy.policy.rules import Rule
from egressgate.proxy.policy.terms import Credential, Secret

_EXTENSIONS = "sec-websocket-extensions"
_FOR_MANY_PARTS = 2**13
"""So many bytes are masked at once where a sender can pack them with events, messages or frames."""
_LINE_END = re.compile(rb"\n")
_RECORD_ENDS = {
    EVENT_STREAM: re.compile(rb"\n\r?\n"),
    "application/x-ndjson": _LINE_END,
    "application/jsonl": _LINE_END,
}


class Searches:
    """What finds the secrets of one rule."""

    def __init__(self, *added: tuple[Credential, Secret]) -> None:
        parts = {part for _, secret in added for part in secret.parts}
        logins = (each.header_value(secret.text) for each, secret in added if each.basic is not None)
        verbatim = {login.removeprefix("Basic ").rstrip("=") for login in logins}
        # When S3 rejects a signature, it shows the signed headers byte by byte.
        verbatim |= {part.encode().hex(" ") for _, secret in added if (part := secret.session_token)}
        self.in_bodies = SecretSearch(parts, verbatim=verbatim)
        self._in_heads = SecretSearch(parts, verbatim=verbatim, any_case=True)

    def redact_head(self, response: Response) -> None:
        if self._in_heads.find(f"{response.reason}\n{response.headers.text}".encode("latin-1")).spans:
            response.reason, response.headers = (
                self._text(response.reason),
                Headers(self.fields(response.headers.fields)),
            )

    def fields(self, fields: Fields) -> Fields:
        return [(self._text(name), self._text(value)) for name, value in fields]

    def _text(self, text: str) -> str:
        data = text.encode("latin-1")
        return masked(data, self._in_heads.find(data).spans, keeps_length=False).decode("latin-1")


compiled = lru_cache(maxsize=256)(Searches)


def searches_for(permit: RequestPermit) -> Searches:
    rule = permit.decision.matched
    assert rule
    return compiled(*[(each, permit.secrets[each.secret]) for each in rule.credentials])


class Redact(Filter):
    _is_rpc = False

    def __init__(self, permit: RequestPermit, rule: Rule) -> None:
        self.permit, self._rule = permit, rule

    async def request(self, request: Request) -> None:
        self._is_rpc = request.method == "POST" and is_rpc(request.headers)
        if _EXTENSIONS in request.headers:  # An extension, such as compression, would hide what the frames say.
            request.headers = request.headers.without((_EXTENSIONS,))
        accept_only_known_message_codings(request)
        accept_only_known_codings(request)

    async def response(self, response: Response) -> None:
        searches, is_decoded = searches_for(self.permit), False
        if response.has_body:
            if is_encoded(response) and not await self._is_clean_file(response, searches.in_bodies):
                is_decoded = decompress(self.permit.account, response)
            if response.headers.has_any(MESSAGE_CODINGS):
                decompress_messages(self.permit.account, response)
        masker = self._masker_for(response, searches.in_bodies, is_decoded=is_decoded)
        redact(self.permit, response, searches, masker)

    def _masker_for(self, response: Response, search: SecretSearch, *, is_decoded: bool) -> Masker:
        if response.status == 101:
            if response.headers.get(_EXTENSIONS):
                raise Unreadable("it turns on a WebSocket extension that was not offered")
            return WebSocketMasker(search)
        if is_decoded:
            return BlockMasker(search, _RECORD_ENDS.get(media_type(response.headers)))
        # A sandbox can give a stored file any type, and would then choose where its "messages" end.
        return RpcMasker(search) if self._is_rpc and is_rpc(response.headers) else Masker(search, response.length)

    async def _is_clean_file(self, response: Response, search: SecretSearch) -> bool:
        """A compressed body of known length may be a stored file with a checksum. If it is clean, it is not changed."""
        account, rule = self.permit.account, self._rule
        is_read_by_rule = rule.counts_tokens or isinstance(rule.content, McpRule)
        if is_read_by_rule or not response.length or response.length > account.limit:
            return False
        decoder, masker = whole_decoder_of(response), Masker(search)
        body = await read_whole(account, response, decodes=False)
        async for piece in decoded(account, decoder, body_of(body)):
            masker.feed(piece)
        response.body = sent(account, body)
        return not masker.has_masked


def redact(permit: RequestPermit, response: Response, searches: Searches, masker: Masker) -> None:
    searches.redact_head(response)
    if response.has_body:
        response.body = _masked(permit, response, response.body, searches, masker)


async def _masked(permit: RequestPermit, response: Response, body: Body, searches: Searches, masker: Masker) -> Body:
    timer = ReleaseTimer(masker, response, may_converse=response.length is None and response.status != 101)
    # Each part of a decoded response is written by itself, or TLS records would show how many one read gave.
    if is_apart := isinstance(masker, BlockMasker):
        await asyncio.sleep(0)
    step = PIECE if type(masker) is Masker else _FOR_MANY_PARTS
    async for data in body:
        for start in range(0, len(data), step):
            for piece in masker.feed(data[start : start + step]):
                yield piece
                if is_apart:
                    await asyncio.sleep(0)
            if masker.received > QUICK_SIZE:
                await permit.account.pace()
        if not data:
            yield timer.tick()
        timer.follow()
    if not response.length or masker.released < response.length:
        yield masker.finish()
    if response.trailers:
        response.trailers = searches.fields(response.trailers)
