"""Requests and responses, in no particular version of HTTP. Each is a head, and a body that is read as it comes."""

from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Collection, Hashable, Sequence
from typing import Self

from msgspec import Struct

from egressgate.proxy.net.stream import Ending
from egressgate.proxy.policy.decision import Reason
from egressgate.proxy.policy.destination import Url
from egressgate.proxy.policy.request_rules import HttpRequest

type Fields = Sequence[tuple[str, str]]
"""Names and values, as Latin-1 text, which keeps every byte."""
type Body = AsyncIterator[bytes]

HTTP_10, HTTP_11, HTTP_2 = "HTTP/1.0", "HTTP/1.1", "HTTP/2.0"
_AROUND_A_TARGET, _AROUND_A_REASON = len("  HTTP/1.1\r\n"), len("HTTP/1.1 200 \r\n")
_CHUNKED = ("Transfer-Encoding", "chunked")


class Headers(dict[str, str]):
    """Each name, in lower case, with its value. Repeats are joined with commas. It is never changed."""

    __slots__ = ("fields", "text")

    def __init__(self, fields: Fields = ()) -> None:
        self.fields = fields
        """In the order and spelling in which they were sent."""
        self.text = "\r\n".join(map(": ".join, fields)) + "\r\n\r\n" if fields else "\r\n"
        """As HTTP/1 has them, with the empty line that ends them."""
        for name, value in fields:
            self[name.lower()] = value
        if len(self) < len(fields):
            values = defaultdict(list)
            for name, value in fields:
                values[name.lower()].append(value)
            self.update({name: ", ".join(each) for name, each in values.items()})

    def has_any(self, names: Collection[str]) -> bool:
        return not self.keys().isdisjoint(names)

    def get_all(self, name: str) -> list[str]:
        if len(self) == len(self.fields):
            return [self[name]] if name in self else []
        return [value for other, value in self.fields if other.lower() == name]

    def words(self, name: str) -> list[str]:
        """Return the items of a header that is a list, in lower case. Only HTTP's own white space is trimmed."""
        value = self.get(name, "").lower()
        if "," not in value:
            return [value] if value else []
        return [word.strip(" \t") for word in value.split(",")]

    def without(self, names: Collection[str]) -> "Headers":
        if self.keys().isdisjoint(names):
            return self
        return Headers([field for field in self.fields if field[0].lower() not in names])

    def replacing(self, name: str, value: str) -> "Headers":
        folded = name.lower()
        others = [field for field in self.fields if field[0].lower() != folded] if folded in self else self.fields
        return Headers([*others, (name, value)])

    @property
    def size(self) -> int:
        return len(self.text)


class _NoBody:
    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        raise StopAsyncIteration


NO_BODY: Body = _NoBody()


class Message(Struct, kw_only=True, eq=False):
    """What requests and responses have alike. A filter changes a message in place, and may wrap its body in another."""

    body: Body = NO_BODY
    trailers: Fields = ()
    """These are set just before the body ends."""
    ending: Ending = Ending.CLEAN
    """If the body ran until the end of its connection, how that ended."""
    tick_wanters: int = 0
    """While this is above zero, the body gives a *tick*, an empty piece, for each 20 ms that it awaits its sender."""

    def change_trailers(self, change: Callable[[Fields], Fields]) -> None:
        """Have them changed once they have come."""
        self.body = self._with_changed_trailers(self.body, change)

    async def _with_changed_trailers(self, body: Body, change: Callable[[Fields], Fields]) -> Body:
        async for piece in body:
            yield piece
        self.trailers = self.trailers and change(self.trailers)


class Request(Message, eq=False):
    method: str
    target: str
    """The path and the query."""
    headers: Headers
    length: int | None = 0
    """The body's length, if it is known."""
    has_body: bool = False
    version: str = HTTP_11
    url: Url | None = None
    """The whole URL, if the client sent one in HTTP/1."""
    authority: str = ""
    """HTTP/2's :authority."""
    pool_key: Hashable = None
    """Only requests with equal keys may follow one another on an HTTP/1 connection to the origin."""
    needs_origin: bool = True
    """A filter that has the answer already turns this off. It then gets an empty 200 to fill in."""
    _for_rules: HttpRequest | None = None

    @property
    def size(self) -> int:
        """How many bytes its head takes in HTTP/1."""
        return len(self.method) + len(self.target) + _AROUND_A_TARGET + len(self.headers.text)

    @property
    def is_websocket(self) -> bool:
        return not self.has_body and self.headers.words("upgrade") == ["websocket"]

    def set_body(self, body: Body, length: int) -> None:
        """Give it a body that was held, and now goes on whole."""
        self.headers = self.headers.without(("expect", "trailer", "transfer-encoding"))
        if self.headers.get("content-length") != str(length):
            self.headers = self.headers.replacing("Content-Length", str(length))
        self.body, self.length, self.has_body, self.trailers = body, length, True, ()

    def change_trailers(self, change: Callable[[Fields], Fields]) -> None:
        """In HTTP/1, only a body in chunks can have any."""
        if self.length is None or self.version == HTTP_2:
            super().change_trailers(change)

    def for_rules(self) -> HttpRequest:
        """The rules learn of a body from the headers, as HTTP/1 has them."""
        fields = [*self.headers.fields, _CHUNKED] if self.length is None else self.headers.fields
        now = HttpRequest(self.method, self.target, fields)
        if self._for_rules is None or now != self._for_rules:  # Otherwise its path has been read already.
            self._for_rules = now
        return self._for_rules


class Response(Message, eq=False):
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
        """How many bytes its head takes in HTTP/1."""
        return _AROUND_A_REASON + len(self.reason) + len(self.headers.text)

    @property
    def is_interim(self) -> bool:
        """Whether another response follows. After 101, bytes of another protocol follow in both directions."""
        return self.status < 200 and self.status != 101

    def set_body(self, body: Body, length: int | None) -> None:
        """Give it a body of another length."""
        self.body, self.length, self.headers = body, length, self.headers.without(("content-length",))
        if length is not None:
            self.headers = self.headers.without(("transfer-encoding",)).replacing("Content-Length", str(length))
            self.until_close, self.ending = False, Ending.CLEAN


async def body_of(data: bytes, rest: Body = NO_BODY) -> Body:
    """Return a body that gives `data` in one piece, and then the rest."""
    if data:
        yield data
    del data
    async for piece in rest:
        yield piece


class HeadTooLarge(Exception):
    """A head, a chunk's size line or the trailers are over the limit."""


class Reset(Exception):
    """A peer has given up on one exchange, or has failed in it."""

    def __init__(self, code: int | None = None, ending: Ending = Ending.TRUNCATED, *, may_retry: bool = False) -> None:
        self.code = code
        """HTTP/2's error code, if the peer gave one."""
        self.ending = ending
        self.may_retry = may_retry
        """Whether the origin closed a connection that it had kept alive, before any answer. Clients then try again."""


class ClientReset(Reset):
    pass


class OriginReset(Reset):
    why = "it did not send a whole, valid HTTP response"


class Reply(Exception):
    """A response of the proxy's own. The origin gets nothing more of the request."""

    def __init__(self, head: Response, body: bytes = b"", reason: Reason = Reason.DONE) -> None:
        super().__init__(head.status)
        self.head, self.body, self.reason = head, body, reason
