"""The tokens that a model's response says it used, in Anthropic's API and in OpenAI's."""

from contextlib import suppress
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

type _Count = Annotated[int, Meta(ge=0)] | None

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
        return {name: count for name in _Counts.__struct_fields__ if (count := getattr(self, name)) is not None}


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

    @property
    def tokens(self) -> int | None:
        return max(sum(self._counts.values()), self._in_iterations) if self._counts else None

    def read(self, data: bytes) -> bool:
        """Take in a whole response, or one event's data. Return whether it is a chat's chunk with nothing but usage."""
        self.is_final |= data == b"[DONE]"
        with suppress(msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            message = _decode(data)
            self.is_final |= message.type in _FINAL_EVENTS
            for holder in (message, message.message, message.response):
                if isinstance(holder, _Holder) and (usage := holder.usage):
                    self._counts |= usage.given()
                    total = sum(sum(each.given().values()) for each in usage.iterations or ())
                    self._in_iterations = max(self._in_iterations, total)
            return message.usage is not None and message.choices == []
        return False
