"""Reading a copy of a model's response as it passes, for the tokens that it used and the ids that it gives.

The response may be JSON, server-sent events or Bedrock's binary events. Its text is dropped as it arrives, so what is
kept does not grow with the length of an answer.
"""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from egressgate.proxy.content.errors import ContentTooLarge, Unreadable
from egressgate.proxy.content.model import LOADED_BY_ID, MAX_TOKENS
from egressgate.proxy.content.streams import EventSplitter, data_of

type _Count = Annotated[float, Meta(ge=0)] | None

_FINAL_EVENTS = ("message_stop", "response.completed", "response.incomplete", "response.failed")
_LONGEST_STRING = 1024
_MOST_OBJECTS = 2**19
_STRING = re.compile(rb'"(?:([^"\r\n]{0,%d}+)|[^"\r\n]*+)"' % _LONGEST_STRING)
_NUMBERS = re.compile(rb",[-+.,\deE \n]{64,}+")
_AWS_EVENTS = "application/vnd.amazon.eventstream"
_AWS_PRELUDE, _AWS_CHECKSUM = 12, 4


class _Counts(Struct):
    """OpenAI's counts of cached and reasoning tokens are parts of these. Anthropic's cache counts are additions."""

    input_tokens: _Count = None
    cache_creation_input_tokens: _Count = None
    cache_read_input_tokens: _Count = None
    output_tokens: _Count = None
    prompt_tokens: _Count = None
    completion_tokens: _Count = None

    def given(self) -> dict[str, int]:
        counts = ((name, getattr(self, name)) for name in _Counts.__struct_fields__)
        return {name: math.ceil(min(count, MAX_TOKENS)) for name, count in counts if count is not None}


class _Usage(_Counts):
    iterations: list[_Counts] | None = None
    """Anthropic's totals leave out some kinds of iteration, such as a compaction."""


class _Holder(Struct):
    usage: _Usage | None = None


class _Message(_Holder):
    type: str | None = None
    message: _Holder | str | None = None
    response: _Holder | str | None = None
    choices: list[msgspec.Raw] | None = None


_decode = msgspec.json.Decoder(_Message).decode


class Usage:
    """What a response has reported so far. Each count is cumulative, and an event may give only some of them."""

    def __init__(self) -> None:
        self.is_final = False
        """Whether the response has said that it is over."""
        self._counts: dict[str, int] = {}
        self._in_iterations = 0
        self._is_in_doubt = False

    @property
    def reported(self) -> int:
        """Return the sum of the counts that could be read."""
        return min(max(sum(self._counts.values()), self._in_iterations), MAX_TOKENS)

    @property
    def tokens(self) -> int | None:
        """Return what was used, or None if the response has not said, or has said it in a way that cannot be read."""
        return self.reported if self._counts and not self._is_in_doubt else None

    def read(self, data: bytes) -> bool:
        """Take in a whole response, or one event's data. Return whether it is a chat's chunk with nothing but usage."""
        self.is_final |= data == b"[DONE]"
        try:
            message = _decode(data)
        except (ValueError, RecursionError):
            self._is_in_doubt |= b'"usage"' in data
            return False
        self.is_final |= message.type in _FINAL_EVENTS
        for holder in (message, message.message, message.response):
            if isinstance(holder, _Holder) and (usage := holder.usage):
                self._counts |= {name: max(count, self._counts.get(name, 0)) for name, count in usage.given().items()}
                total = sum(sum(each.given().values()) for each in usage.iterations or ())
                self._in_iterations = max(self._in_iterations, total)
        return message.usage is not None and message.choices == []


class Outline:
    """Turns JSON, or lines that hold it, into the same without its long strings and its long lists of numbers."""

    def __init__(self) -> None:
        self._rest = b""
        """The start of a string whose end has not come."""

    def feed(self, data: bytes) -> bytes:
        if len(data) <= _LONGEST_STRING and data.endswith(b"\n\n") and not self._rest:  # This is a whole, short event.
            return data
        data = (self._rest + data).replace(b"\\\\", b"__").replace(b'\\"', b"__")
        # No string has a line break, so a stray quote in one line of an event stream cannot shift those in the next.
        line = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
        end = data.rfind(b'"') if data.count(b'"', line) % 2 else len(data)
        data, rest = data[:end], data[end:]
        self._rest = rest if len(rest) <= _LONGEST_STRING + 3 else b'"' + b"_" * (_LONGEST_STRING + 1) + rest[-1:]
        if max(map(len, data.split(b'"'))) > _LONGEST_STRING:
            data = _STRING.sub(rb'"\1"', data)
        return _NUMBERS.sub(_last_number, data)


def _last_number(numbers: re.Match[bytes]) -> bytes:
    return b"," + numbers[0].rpartition(b",")[2]


class _AwsChunk(Struct):
    data: bytes = msgspec.field(name="bytes")


class AwsEventSplitter:
    """Cuts apart AWS's binary event stream. The client checks its checksums, and TLS has protected them so far."""

    def __init__(self) -> None:
        self.rest = bytearray()

    def feed(self, data: bytes) -> Iterator[bytes]:
        """Yield the data of each event that is now whole. An error's message has none."""
        self.rest += data
        while len(self.rest) >= _AWS_PRELUDE and len(self.rest) >= (size := int.from_bytes(self.rest[:4])):
            start = _AWS_PRELUDE + int.from_bytes(self.rest[4:8])
            if size < start + _AWS_CHECKSUM:
                raise Unreadable("one of its events is shorter than its own headers")
            payload = self.rest[start : size - _AWS_CHECKSUM]
            del self.rest[:size]
            with suppress(ValueError, RecursionError):
                yield msgspec.json.decode(payload, type=_AwsChunk).data


class _Part(Struct):
    """The places where a provider puts ids. A tool's input and metadata are not among them: a client chooses those."""

    type: str | None = None
    id: str | None = None
    file_id: str | None = None
    container_id: str | None = None
    message: "_Parts" = None
    response: "_Parts" = None
    item: "_Parts" = None
    output: "_Parts" = None
    container: "_Parts" = None
    file: "_Parts" = None
    audio: "_Parts" = None
    environment: "_Parts" = None
    choices: "_Parts" = None
    delta: "_Parts" = None
    content: "_Parts" = None
    content_block: "_Parts" = None
    annotations: "_Parts" = None


type _Parts = _Part | list[_Part | str] | str | None

_INNER = _Part.__struct_fields__[4:]
_ALWAYS_STORED = ("container", "file", "audio")
_STORED_IF_ASKED = (None, "message", "response", "item", "output")
_decode_part = msgspec.json.Decoder(_Part).decode
_MAY_GIVE_IDS = re.compile(rb'"(?:file_|container_)?id"').search


class ModelResponse:
    def __init__(self, media_type: str, *, gives_ids: bool, is_stored: bool) -> None:
        """`is_stored` says whether the provider keeps the response, so that a later request can name it."""
        self.usage = Usage()
        self._events = 0
        self._gives_ids, self._is_stored = gives_ids, is_stored
        self._aws = AwsEventSplitter() if media_type == _AWS_EVENTS else None
        self._outline, self._splitter, self._json = Outline(), EventSplitter(), bytearray()
        self._is_json: bool | None = None
        """The first byte tells, since not every server gives its event stream a type."""
        self._last_ids: set[str] = set()

    @property
    def held(self) -> int:
        """Return how many bytes it keeps."""
        return len(self._json) + len((self._aws or self._splitter).rest)

    def estimate(self, input_tokens: int) -> int:
        """Return about what was used so far, for a response with no final count. Most events hold one token."""
        return min((self.usage.reported or input_tokens) + self._events, MAX_TOKENS)

    def feed(self, piece: bytes) -> set[str]:
        """Take in decoded bytes, and return the ids that they give."""
        if self._aws:
            return self._read(list(self._aws.feed(piece)))
        if self._is_json is None and (start := piece.lstrip()):
            self._is_json = start.startswith(b"{")
        outline = self._outline.feed(piece)
        if self._is_json:
            self._json += outline
            return set()
        return self._read([data for data in map(data_of, self._splitter.feed(outline)) if data])

    def finish(self) -> set[str]:
        """Read what is left at the end of the body, which is all of it if it is JSON."""
        rest, self._json = bytes(self._json) or data_of(bytes(self._splitter.rest)), bytearray()
        self._splitter.rest.clear()
        ids = self._read([rest] if rest else [])
        self.usage.is_final |= bool(self._is_json)
        return ids

    def _read(self, messages: list[bytes]) -> set[str]:
        ids: set[str] = set()
        self._events += len(messages)
        for data in messages:
            if len(data) > _MOST_OBJECTS and data.count(b"{") > _MOST_OBJECTS:
                raise ContentTooLarge(f"it has over {_MOST_OBJECTS:,} objects")
            self.usage.read(data)
            if self._gives_ids and _MAY_GIVE_IDS(data):
                with suppress(ValueError, RecursionError):
                    ids.update(filter(None, self._ids_in(_decode_part(data), None)))
        new = ids - self._last_ids  # Each chunk of a chat repeats its id.
        self._last_ids = ids or self._last_ids
        return new

    def _ids_in(self, part: _Part, key: str | None) -> Iterator[str | None]:
        yield from (part.file_id, part.container_id)
        if key in _ALWAYS_STORED or part.type in LOADED_BY_ID or (self._is_stored and key in _STORED_IF_ASKED):
            yield part.id
        for name in _INNER:
            if inner := getattr(part, name):
                for each in inner if isinstance(inner, list) else (inner,):
                    if isinstance(each, _Part):
                        yield from self._ids_in(each, name)
