"""Keeping a client from reading a stored secret in ranges that are each too short to be recognised.

The origin is asked for a margin on each side of the range. The margins are cut off once the response is redacted.
"""

import re
from collections.abc import Iterable

from msgspec.structs import replace

from egressgate.proxy.content.errors import Unreadable
from egressgate.proxy.content.ranges import (
    ContentRange,
    Range,
    is_in_bytes,
    is_partial,
    parse_content_range,
    parse_range,
)
from egressgate.proxy.http.filters.base import Filter
from egressgate.proxy.http.filters.bodies import media_type, refusing_unreadable
from egressgate.proxy.http.filters.permit import RequestPermit
from egressgate.proxy.http.filters.redaction import searches_for
from egressgate.proxy.http.messages import Headers, RequestHead, RequestPart, ResponseHead, ResponsePart
from egressgate.proxy.policy.credentials import Credential

_RANGE_HEADERS = ("range", "x-ms-range")
_ASKS_FOR_A_CHECKSUM = ("x-ms-range-get-content-md5", "x-ms-range-get-content-crc64")
_CHECKSUM = re.compile(r"content-(?:md5|digest)|x-amz-checksum-.*|x-ms-content-crc64", re.IGNORECASE)
_S3_PART = re.compile(r"[?&]partNumber=")


class WidenRanges(Filter):
    __slots__ = ("_asked", "_credentials", "_is_for_a_part", "_kept", "_margin", "_offset", "_permit")

    def __init__(self, permit: RequestPermit, credentials: tuple[Credential, ...]) -> None:
        self._permit, self._credentials = permit, credentials
        self._asked: Range | None = None
        self._kept: range | None = None
        """The offsets in the origin's body of what the client gets, if that is not all."""
        self._offset = 0

    def request(self, part: RequestPart) -> Iterable[RequestPart]:
        if not isinstance(part, RequestHead):
            return (part,)
        names = [name for name in _RANGE_HEADERS if name in part.headers and is_in_bytes(part.headers.get(name))]
        # The parts of an object in S3 were cut by whoever uploaded it, and not by the reader.
        self._is_for_a_part = not names and bool(_S3_PART.search(part.target))
        is_a_read = part.method == "GET" or (part.method == "POST" and not part.has_body)
        if not (names and is_a_read):  # In an upload, these headers can say where to write.
            return (part,)
        headers = part.headers.without((*names, *_ASKS_FOR_A_CHECKSUM))
        ranges = {parse_range(part.headers.get(name) or "") for name in names}
        self._asked = ranges.pop() if len(ranges) == 1 else None
        if self._asked:  # Otherwise the client gets the whole, as from any origin that does not serve such ranges.
            self._margin = searches_for(self._permit, self._credentials).in_bodies.reach
            headers = Headers(
                [*headers.fields, *((name.title(), str(self._asked.widened(self._margin))) for name in names)]
            )
        return (replace(part, headers=headers),)

    def response(self, part: ResponsePart) -> Iterable[ResponsePart]:
        if isinstance(part, ResponseHead):
            is_mislabelled = part.status == 200 and self._asked is not None and "content-range" in part.headers
            if part.has_body and (part.status == 206 or is_mislabelled):
                with refusing_unreadable(self._permit, "response"):
                    return (self._narrowed(part),)
        elif self._kept is not None and isinstance(part, bytes):
            start, self._offset = self._offset, self._offset + len(part)
            data = part[max(self._kept.start - start, 0) : max(self._kept.stop - start, 0)]
            return (data,) if data else ()
        return (part,)

    def _narrowed(self, head: ResponseHead) -> ResponseHead:
        content_range = head.headers.get("content-range")
        if self._asked is None:
            is_cut = is_partial(content_range) and not self._is_for_a_part
            if is_cut or media_type(head.headers) == "multipart/byteranges":
                raise Unreadable("it is only a part of a file. Ask for one range, with a GET and a Range header")
            return head
        given = parse_content_range(content_range or "")
        if given is None or head.length not in (None, given.length):
            raise Unreadable("its Content-Range does not say which bytes it holds")
        wanted = self._asked.within(given)
        if wanted == given:
            return head
        if given.total is not None and self._asked.first >= given.total:
            self._kept = range(0)
            return _emptied(head, given.total)
        wanted = self._with_margins(wanted, given)
        self._kept = range(wanted.first - given.first, wanted.last + 1 - given.first)
        headers = Headers([field for field in head.headers.fields if not _CHECKSUM.fullmatch(field[0])])
        return replace(head, headers=_sized(headers, str(wanted), wanted.length), length=wanted.length)

    def _with_margins(self, wanted: ContentRange, given: ContentRange) -> ContentRange:
        """An origin may send less than it was asked for. The client then gets less too, and asks for the rest."""
        if given.total is not None and given.last + 1 < given.total:
            wanted = wanted._replace(last=min(wanted.last, given.last - self._margin))
        if wanted.length <= 0:
            raise Unreadable("it holds too little of the range that was asked for")
        return wanted


def _emptied(head: ResponseHead, total: int) -> ResponseHead:
    """Only the margin was within the file, so the client's own range cannot be satisfied."""
    headers = _sized(Headers(), f"bytes */{total}", 0)
    return ResponseHead(416, headers, 0, reason="Range Not Satisfiable", version=head.version)


def _sized(headers: Headers, content_range: str, length: int) -> Headers:
    headers = headers.without(("transfer-encoding",)).replacing("Content-Range", content_range)
    return headers.replacing("Content-Length", str(length))
