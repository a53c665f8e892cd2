"""The tokens that a model's response says it used, in Anthropic's API and in OpenAI's."""

import math
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

MAX_TOKENS = 10**9
"""The most that one request is charged, whatever it asks for and whatever its response reports."""

type _Count = Annotated[float, Meta(ge=0)] | None

_FINAL_EVENTS = ("message_stop", "response.completed", "response.incomplete", "response.failed")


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
