"""Request rules: which methods and paths a rule allows.

The request is forwarded as it was sent, and origins disagree on what a path means. So a path is read in every
way that an origin might read it, and each reading must be allowed. One that could climb out of its folder under
any reading is refused outright.
"""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from urllib.parse import unquote

from msgspec import Struct

type Segments = tuple[str, ...]

_MAX_PATH = 4096
_MAX_DECODINGS = 3
_PATTERN = re.compile(r"(\*|[A-Za-z-]+(?:\s*[,|]\s*[A-Za-z-]+)*)\s+(/\S*)")
_SCOPED_PACKAGE = re.compile(r"/((?:@|%40)[\w.-]+)%2[fF](?=[\w.*-]+(?:/|\Z))", re.ASCII)
_UNSAFE = re.compile(r"[\x00-\x1f\x7f\\\ufffd\ud800-\udfff]")
_METHOD_OVERRIDES = ("x-http-method-override", "x-http-method", "x-method-override")
_PATH_OVERRIDES = ("x-original-url", "x-original-uri", "x-rewrite-url", "x-override-url", "x-forwarded-uri")


class Ambiguous(ValueError):
    """Origins could read this request in a way that the rules cannot judge."""


class HttpRequest(Struct, frozen=True):
    """The parts of an HTTP request that rules look at."""

    method: str
    target: str
    """The path, with its query."""
    headers: Sequence[tuple[str, str]] = ()

    @property
    def path(self) -> str:
        return self.target.partition("?")[0]

    @property
    def has_body(self) -> bool:
        framing = ((name.lower(), value) for name, value in self.headers)
        return any(
            name == "transfer-encoding" or (name == "content-length" and value != "0") for name, value in framing
        )

    @property
    def overrides(self) -> list[tuple[str, str]]:
        """Return the headers that override the method or the path. CGI and PHP treat `-`, `_` and `.` alike."""
        plain = ((re.sub(r"[_.]", "-", name.lower()), value) for name, value in self.headers)
        return [(name, value) for name, value in plain if name in _METHOD_OVERRIDES + _PATH_OVERRIDES]

    def readings(self) -> list[tuple[str, Segments]]:
        """Return each method and path that an origin might act on. Raise `Ambiguous` if that is not safe to tell."""
        if self.method.upper() in ("GET", "HEAD") and self.has_body:
            raise Ambiguous("an origin may ignore the body of a GET or HEAD, and then read it as another request")
        methods = {self.method}
        for name, value in self.overrides:
            if name in _PATH_OVERRIDES:
                raise Ambiguous(f"the header {name} can replace the path")
            methods.add(value.strip().upper())
        for parameter in re.split(r"[&;]", self.target.partition("?")[2]):
            name, _, value = parameter.partition("=")
            if re.fullmatch(
                r"\s*[_.]method|\$httpmethod|\$?x-http-method(-override)?", unquote(name).replace("+", " ").lower()
            ):
                methods.add(unquote(value).strip().upper())
        if len(methods) > 2:
            raise Ambiguous("it overrides its method more than once")
        return [(method, segments) for segments in _path_readings(self.path) for method in methods]


class RequestPattern(Struct, frozen=True):
    methods: tuple[str, ...]
    """The allowed methods. An empty tuple allows every method."""
    segments: Segments

    def __str__(self) -> str:
        return f"{','.join(self.methods) or '*'} /{'/'.join(self.segments)}"

    def covers(self, method: str, path: Segments) -> bool:
        if self.methods and method not in self.methods:
            return False
        # This holds each number of path segments that the pattern so far can match, so there is no backtracking.
        reached = {0}
        for wanted in self.segments:
            if wanted == "**":
                reached = set(range(min(reached), len(path) + 1))
            else:
                reached = {at + 1 for at in reached if at < len(path) and fits_segment(path[at], wanted)}
            if not reached:
                return False
        return len(path) in reached


def allows(patterns: Sequence[RequestPattern], readings: Iterable[tuple[str, Segments]]) -> bool:
    return all(any(pattern.covers(*reading) for pattern in patterns) for reading in readings)


def parse_request_pattern(text: str) -> RequestPattern:
    if not (match := _PATTERN.fullmatch(text)):
        raise ValueError('write a method and a path, as in "GET /repos/acme/**"')
    if re.search(r"[?#;]", match[2]):
        raise ValueError("only the path is matched: leave out the query, and anything after ; or #")
    segments = tuple(map(unquote, _split(match[2])))
    if any("**" in segment and segment != "**" for segment in segments):
        raise ValueError("** stands for whole segments, so it goes between slashes")
    if any(segment in (".", "..") or "/" in segment for segment in segments) or "" in segments[:-1]:
        raise ValueError("write the path plainly, with no dot segment, doubled slash or %2F")
    return RequestPattern(() if match[1] == "*" else tuple(sorted(re.split(r"\s*[,|]\s*", match[1].upper()))), segments)


def fits_segment(segment: str, wanted: str) -> bool:
    if "*" not in wanted:
        return segment == wanted
    return segment != "" and fnmatchcase(segment, wanted.replace("[", "[[]").replace("?", "[?]"))


def _split(path: str) -> Segments:
    """Split a path into segments. npm writes @scope/name as @scope%2Fname, which always counts as two."""
    return tuple(_SCOPED_PACKAGE.sub(r"/\1/", path).split("/")[1:])


def _path_readings(path: str) -> set[Segments]:
    if not path.startswith("/") or "#" in path or len(path) > _MAX_PATH:
        raise Ambiguous(f"its path does not start with a slash, has a fragment, or is over {_MAX_PATH} characters")
    once = tuple(map(unquote, _split(path)))
    texts = ["/" + "/".join(once)]
    while (again := unquote(texts[-1])) != texts[-1]:  # A gateway and the server behind it may each decode.
        texts.append(again)
        if len(texts) > _MAX_DECODINGS:
            raise Ambiguous("its path is encoded over and over")
    texts += [unicodedata.normalize("NFKC", text) for text in texts]
    if any(_UNSAFE.search(text) for text in texts) or "%u" in texts[0].lower():
        raise Ambiguous("its path has a backslash, a control character or a broken encoding")
    texts += [re.split(r"[?#]", text)[0] for text in texts]
    readings = {once, *(tuple(text.split("/")[1:]) for text in texts)}
    readings |= {tuple(segment.partition(";")[0] for segment in reading) for reading in readings}
    readings |= {(*filter(None, reading[:-1]), reading[-1]) for reading in readings}
    if any(segment.strip() in (".", "..") for reading in readings for segment in reading):
        raise Ambiguous("its path has a dot segment")
    return readings
