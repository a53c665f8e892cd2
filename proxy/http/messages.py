"""The parts of a message, in no particular version of HTTP. A message is a head, any number of bytes, and an end."""

from collections.abc import Collection, Hashable, Sequence
from enum import Enum, auto

from msgspec import Struct
from msgspec.structs import replace

from egressgate.proxy.policy.request_rules import HttpRequest
from egressgate.proxy.policy.targets import Url

type Fields = Sequence[tuple[str, str]]
"""Names and values, as Latin-1 text, which keeps every byte."""

HTTP_10, HTTP_11, HTTP_2 = "HTTP/1.0", "HTTP/1.1", "HTTP/2.0"
_CHUNKED = ("Transfer-Encoding", "chunked")


class Headers:
    """Fields in the order and spelling in which they were sent. They are looked up by their names in lower case."""

    __slots__ = ("_values", "fields")

    def __init__(self, fields: Fields = ()) -> None:
        self.fields = fields
        self._values = {name.lower(): value for name, value in fields}

    def __contains__(self, name: str) -> bool:
        return name in self._values

    def has_any(self, names: Collection[str]) -> bool:
        return not self._values.keys().isdisjoint(names)

    def get_all(self, name: str) -> list[str]:
        if name not in self._values:
            return []
        if len(self._values) == len(self.fields):
            return [self._values[name]]
        return [value for other, value in self.fields if other.lower() == name]

    def get(self, name: str) -> str | None:
        """Return a header's value. Repeats are joined with commas."""
        value = self._values.get(name)
        return value if value is None or len(self._values) == len(self.fields) else ", ".join(self.get_all(name))

    def words(self, name: str) -> list[str]:
        """Return the items of a header that is a list, in lower case. Only HTTP's own white space is trimmed."""
        if name in self._values and (value := self.get(name)):
            return [word.strip(" \t") for word in value.lower().split(",")]
        return []

    def without(self, names: Collection[str]) -> "Headers":
        if self._values.keys().isdisjoint(names):
            return self
        return Headers([field for field in self.fields if field[0].lower() not in names])

    def replacing(self, name: str, value: str) -> "Headers":
        return Headers([*self.without((name.lower(),)).fields, (name, value)])

    @property
    def size(self) -> int:
        """How many bytes they take in HTTP/1."""
        return len("".join(map("".join, self.fields))) + 4 * len(self.fields) + 2


class RequestHead(Struct):
    method: str
    target: str
    """The path and the query."""
    headers: Headers
    length: int | None = 0
    """The body's length, if it is known."""
    has_body: bool = False
    """False if nothing but a bare end can follow."""
    version: str = HTTP_11
    url: Url | None = None
    """The whole URL, if the client sent one in HTTP/1."""
    authority: str = ""
    """HTTP/2's :authority."""
    pool_key: Hashable = None
    """Only requests with equal keys may follow one another on an HTTP/1 connection to the origin."""

    @property
    def size(self) -> int:
        return len(self.method) + len(self.target) + len(HTTP_11) + 4 + self.headers.size

    @property
    def is_websocket(self) -> bool:
        return not self.has_body and self.headers.words("upgrade") == ["websocket"]

    def for_body(self, body: bytes) -> "RequestHead":
        """Return the head for a body that was held, and now goes on whole."""
        headers = self.headers.without(("expect", "trailer", "transfer-encoding"))
        return replace(
            self, headers=headers.replacing("Content-Length", str(len(body))), length=len(body), has_body=True
        )

    def for_rules(self) -> HttpRequest:
        """The rules learn of a body from the headers, as HTTP/1 has them."""
        fields = [*self.headers.fields, _CHUNKED] if self.length is None else self.headers.fields
        return HttpRequest(self.method, self.target, fields)


class ResponseHead(Struct):
    status: int
    headers: Headers
    length: int | None = None
    has_body: bool = True
    reason: str = ""
    version: str = HTTP_11
    until_close: bool = False
    """Whether the end of the connection is what ends the body."""

    @property
    def size(self) -> int:
        return len(HTTP_11) + 7 + len(self.reason) + self.headers.size

    @property
    def is_interim(self) -> bool:
        """Whether another head follows. After 101, bytes of another protocol follow in both directions."""
        return self.status < 200 and self.status != 101


class Ending(Enum):
    """How a connection ends. A body that runs until then is known to be whole only if it ends cleanly."""

    CLEAN = auto()
    RAGGED = auto()
    """Without TLS's close_notify."""
    RESET = auto()


class End(Struct, frozen=True):
    trailers: Fields = ()
    ending: Ending = Ending.CLEAN


class Reset(Struct, frozen=True):
    """A peer has given up on one exchange, or has failed in it."""

    code: int | None = None
    """HTTP/2's error code, if the peer gave one."""
    ending: Ending = Ending.RAGGED
    may_retry: bool = False
    """Whether the origin closed a connection that it had kept alive, before any answer. Clients then try again."""


type RequestPart = RequestHead | bytes | End
type ResponsePart = ResponseHead | bytes | End
type Part = RequestHead | ResponseHead | bytes | End

END = End()


class HeadTooLarge(Exception):
    """A head, a chunk's size line or the trailers are over the limit."""
