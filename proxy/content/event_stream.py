"""Server-sent events, cut apart without changing a byte of them."""

import codecs
import re

_END = re.compile(rb"(?:\r\n|\n|\r(?!\n)){2}")


class EventSplitter:
    def __init__(self) -> None:
        self.rest = bytearray()
        """The start of an event whose end has not come."""
        self._ended_in_cr = False

    def feed(self, data: bytes) -> list[bytes]:
        """Return the events that are now whole, each with its blank line."""
        if not (self.rest or self._ended_in_cr) and data.find(b"\n\n") == len(data) - 2 >= 0 and b"\r" not in data:
            return [data]  # Most reads bring just one event.
        events, start, searched = [], 0, max(len(self.rest) - 3, 0)
        if self._ended_in_cr and data.startswith(b"\n"):  # This is the last byte of the event before.
            events, start, searched = [b"\n"], 1, 1
        self.rest += data
        for end in [match.end() for match in _END.finditer(self.rest, searched)]:
            events.append(bytes(self.rest[start:end]))
            start = end
        del self.rest[:start]
        self._ended_in_cr = not self.rest and data.endswith(b"\r") if data else self._ended_in_cr
        return events


def data_of(event: bytes) -> bytes:
    lines = event.removeprefix(codecs.BOM_UTF8).splitlines()
    return b"\n".join([line[5:].removeprefix(b" ") for line in lines if line.startswith(b"data:")])


def with_data(event: bytes, data: bytes) -> bytes:
    """Return the event with other data, which must be one line. Its id and its type stay."""
    lines = event.removeprefix(codecs.BOM_UTF8).splitlines()
    return b"\n".join([*(line for line in lines if line and not line.startswith(b"data:")), b"data: " + data, b"\n"])
