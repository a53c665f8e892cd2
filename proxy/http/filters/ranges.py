"""Keeping a client from reading a stored secret in ranges that are each too short to be recognised.

The origin is asked for a margin on each side of the range. The margins are cut off once the response is redacted.
"""

import re

from msgspec.structs import replace

from egressgate.proxy.content.errors import Unreadable
from egressgate.proxy.http.byte_ranges import (
    ContentRange,
    Range,
    is_in_bytes,
    is_partial,
    parse_content_range,
    parse_range,
)
from egressgate.proxy.http.filters.base import Filter, media_type
from egressgate.proxy.http.filters.redaction import searches_for
from egressgate.proxy.http.messages import Body, Headers, Request, Response

_RANGE_HEADERS = ("range", "x-ms-range")
_ASKS_FOR_A_CHECKSUM = ("x-ms-range-get-content-md5", "x-ms-range-get-content-crc64")
_CHECKSUM = re.compile(r"content-(?:md5|digest)|x-amz-checksum-.*|x-ms-content-crc64", re.IGNORECASE)
_S3_PART = re.compile(r"[?&]partNumber=")


class WidenRanges(Filter):
    _asked: Range | None = None
    _margin = 0
    _target = ""
    """Set only if the request names no range."""

    async def request(self, request: Request) -> None:
        headers, self._target = request.headers, request.target
        if not headers.has_any(_RANGE_HEADERS):
            return
        if names := [name for name in _RANGE_HEADERS if name in headers and is_in_bytes(headers[name])]:
            self._target = ""
        is_a_read = request.method == "GET" or (request.method == "POST" and not request.has_body)
        if not (names and is_a_read):  # In an upload, these headers can say where to write.
            return
        ranges = {parse_range(headers.get(name) or "") for name in names}
        self._asked = ranges.pop() if len(ranges) == 1 else None
        request.headers = headers.without((*names, *_ASKS_FOR_A_CHECKSUM))
        if self._asked:  # Otherwise the client gets the whole, as from any origin that does not serve such ranges.
            self._margin = searches_for(self.permit).in_bodies.reach
            widened = str(self._asked.widened(self._margin))
            request.headers = Headers([*request.headers.fields, *((name.title(), widened) for name in names)])

    async def response(self, response: Response) -> None:
        is_mislabelled = self._asked is not None and response.status == 200 and "content-range" in response.headers
        if not (response.has_body and (response.status == 206 or is_mislabelled)):
            return
        content_range = response.headers.get("content-range")
        if self._asked:
            self._narrow(response, self._asked, parse_content_range(content_range or ""))
        elif media_type(response.headers) == "multipart/byteranges" or (
            # The parts of an object in S3 were cut by whoever uploaded it, and not by the reader.
            is_partial(content_range) and not _S3_PART.search(self._target)
        ):
            raise Unreadable("it is only a part of a file. Ask for one range, with a GET and a Range header")

    def _narrow(self, response: Response, asked: Range, given: ContentRange | None) -> None:
        if given is None or response.length not in (None, given.length):
            raise Unreadable("its Content-Range does not say which bytes it holds")
        if (wanted := asked.within(given)) == given:
            return
        if given.total is not None and asked.first >= given.total:  # Only the margin was within the file.
            response.status, response.reason = 416, "Range Not Satisfiable"
            response.headers, kept = Headers([("Content-Range", f"bytes */{given.total}")]), range(0)
        else:
            wanted = self._with_margins(wanted, given)
            headers = Headers([field for field in response.headers.fields if not _CHECKSUM.fullmatch(field[0])])
            response.headers = headers.replacing("Content-Range", str(wanted))
            kept = range(wanted.first - given.first, wanted.last + 1 - given.first)
        response.set_body(_only(kept, response.body), len(kept))

    def _with_margins(self, wanted: ContentRange, given: ContentRange) -> ContentRange:
        """An origin may send less than it was asked for. The client then gets less too, and asks for the rest."""
        if given.total is not None and given.last + 1 < given.total:
            wanted = replace(wanted, last=min(wanted.last, given.last - self._margin))
        if wanted.length <= 0:
            raise Unreadable("it holds too little of the range that was asked for")
        return wanted


async def _only(kept: range, body: Body) -> Body:
    offset = 0
    async for data in body:
        yield data[max(kept.start - offset, 0) : max(kept.stop - offset, 0)]
        offset += len(data)
