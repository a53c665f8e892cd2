"""Request rules: which methods and paths a rule allows.

The request is forwarded as it was sent, and origins disagree on what a path means. So a path is read in every
way that an origin might read it, and each reading must be allowed. One that could climb out of its folder under
any reading is refused outright.
"""

import re
import string
import unicodedata
from collections.abc import Sequence, Set
from functools import cached_property
from itertools import pairwise, product
from urllib.parse import unquote

from msgspec import Struct
from msgspec.structs import replace

from egressgate.proxy.common.text import is_like
from egressgate.proxy.policy.operations import Operation

type Segments = tuple[str, ...]

READS = frozenset(("GET", "HEAD", "OPTIONS"))
_MAX_PATH = 4096
_MAX_DECODINGS = 3
_PATTERN = re.compile(r"(\*|[A-Za-z-]+(?:\s*[,|]\s*[A-Za-z-]+)*)\s+(/\S*)")
_SCOPED_PACKAGE = re.compile(r"/((?:@|%40)[\w.-]+)%2[fF](?=[\w.*-]+(?:/|\Z))", re.ASCII)
_PLAIN_PATH = re.compile(r"(?:/(?!\.\.?(?:/|\Z))[A-Za-z0-9._~@:+,=-]++)*+/?")
"""A path that can be read in only one way, as most can."""
_UNSAFE = re.compile(r"[\x00-\x1f\x7f\\\ufffd\ud800-\udfff]")
_TO_LOWER = str.maketrans(string.ascii_uppercase, string.ascii_lowercase)
_METHOD_OVERRIDES = ("x-http-method-override", "x-http-method", "x-method-override")
_METHOD_PARAMETER = re.compile(r"\s*[_.]method|\$httpmethod|\$?x-http-method(-override)?")
_ECHOING_METHOD = re.compile(r"\bTRAC[EK]\b", re.IGNORECASE)
_PATH_OVERRIDES = ("x-original-url", "x-original-uri", "x-rewrite-url", "x-override-url", "x-forwarded-uri")
_FRAMING = ("content-length", "transfer-encoding")
_JUDGED_HEADERS = {name: name for name in _FRAMING} | {
    "".join(spelling): name
    for name in (*_METHOD_OVERRIDES, *_PATH_OVERRIDES)
    for spelling in product(*("-_." if letter == "-" else letter for letter in name))
}
"""The usual name of each header that changes what a request means. CGI and PHP treat `-`, `_` and `.` alike."""


class Ambiguous(ValueError):
    """Origins could read this request in a way that the rules cannot judge."""


class Readings(Struct, frozen=True):
    """Every method and path that an origin might act on, for one request."""

    methods: Set[str]
    paths: set[Segments]
    as_sent: Segments
    """The path split at its plain slashes and then decoded, so that a segment may hold a slash."""
    is_get_with_body: bool

    def in_lower_case(self) -> "Readings":
        paths = {tuple(map(lower_case, path)) for path in self.paths}
        return replace(self, paths=paths, as_sent=tuple(map(lower_case, self.as_sent)))


class HttpRequest(Struct, frozen=True, dict=True):
    """The parts of an HTTP request that rules look at."""

    method: str
    target: str
    """The path, with its query."""
    headers: Sequence[tuple[str, str]] = ()
    operations: Sequence[Operation] = ()
    """What its content asks for, once that has been read."""
    sent_by: str | None = None
    """The index of the package registry whose redirect has sent the client to this address."""

    def with_operations(self, operations: Sequence[Operation]) -> "HttpRequest":
        """What has been worked out from its head is kept."""
        request = replace(self, operations=operations)
        request.__dict__.update(self.__dict__)
        return request

    @property
    def path(self) -> str:
        return self.target.partition("?")[0]

    @cached_property
    def _judged_headers(self) -> list[tuple[str, str]]:
        usual = _JUDGED_HEADERS
        return [(usual[name.lower()], value) for name, value in self.headers if name.lower() in usual]

    @property
    def has_body(self) -> bool:
        for name, value in self._judged_headers:
            if name == "transfer-encoding" or (name == "content-length" and value != "0"):
                return True
        return False

    @property
    def overrides(self) -> list[tuple[str, str]]:
        """Return the headers that override the method or the path."""
        return [(name, value) for name, value in self._judged_headers if name not in _FRAMING]

    @cached_property
    def methods(self) -> Set[str]:
        """Return its method, and each that a header or a query parameter asks the origin to use in its place."""
        methods = {self.method}
        for name, value in self._judged_headers:
            if name in _METHOD_OVERRIDES:
                methods.add(value.strip().upper())
        query = self.target.partition("?")[2]
        if query and "method" in unquote(query).lower():
            for parameter in re.split(r"[&;]", query):
                name, _, value = parameter.partition("=")
                if _METHOD_PARAMETER.fullmatch(unquote(name).replace("+", " ").lower()):
                    methods.add(unquote(value).strip().upper())
        return methods

    @property
    def asks_for_echo(self) -> bool:
        """Return whether an origin might answer with a copy of the request, as it does to TRACE."""
        return _ECHOING_METHOD.search(" ".join(self.methods)) is not None

    def readings(self) -> Readings:
        """Return each method and path that an origin might act on. Raise `Ambiguous` if that is not safe to tell."""
        if isinstance(readings := self.__dict__.get("_readings"), Readings):
            return readings
        method_with_body = self.method.upper() if self.has_body else None
        if method_with_body == "HEAD":
            raise Ambiguous("an origin may ignore the body of a HEAD, and then read it as another request")
        for name, _ in self._judged_headers:
            if name in _PATH_OVERRIDES:
                raise Ambiguous(f"the header {name} can replace the path")
        methods = self.methods
        if len(methods) > 2:
            raise Ambiguous("it overrides its method more than once")
        paths, as_sent = _path_readings(self.path)
        readings = Readings(methods, paths, as_sent, method_with_body == "GET")
        if len(paths) == 1:  # Many readings could take far more memory than the head that they came from.
            self.__dict__["_readings"] = readings
        return readings


class RequestPattern(Struct, frozen=True, dict=True):
    methods: tuple[str, ...]
    """The allowed methods. An empty tuple allows every method."""
    segments: Segments
    """A slash inside one of them was written as %2F."""

    def __str__(self) -> str:
        return f"{','.join(self.methods) or '*'} {self.path}"

    @property
    def path(self) -> str:
        return "/" + "/".join(segment.replace("/", "%2F") for segment in self.segments)

    def in_lower_case(self) -> "RequestPattern":
        return replace(self, segments=tuple(map(lower_case, self.segments)))

    def decoded(self) -> list["RequestPattern"]:
        """Return what this pattern becomes at origins that read its %2F as a slash, if it has one."""
        split = split_again(self.segments)
        forms = {split, _merge_slashes(split)} if split != self.segments else ()
        return [RequestPattern(self.methods, form) for form in forms]

    def covers(self, method: str, path: Segments) -> bool:
        return (not self.methods or method in self.methods) and self.covers_path(path)

    def covers_path(self, path: Segments) -> bool:
        first, middle, last = self._runs
        if last is None:
            return len(path) == len(first) and _fits_run(path, first)
        start, end = len(first), len(path) - len(last)
        if start > end or not _fits_run(path[:start], first) or (last and not _fits_run(path[end:], last)):
            return False
        for run in middle:  # The earliest place for each leaves the most for the rest, so there is no backtracking.
            while start + len(run) <= end and not _fits_run(path[start : start + len(run)], run):
                start += 1
            start += len(run)
        return start <= end

    @cached_property
    def _runs(self) -> tuple[Segments, list[Segments], Segments | None]:
        """The segments before the first `**`, those between each and the next, and those after the last, if any."""
        cuts = [-1, *(at for at, segment in enumerate(self.segments) if segment == "**"), len(self.segments)]
        first, *rest = (self.segments[start + 1 : end] for start, end in pairwise(cuts))
        return first, rest[:-1], rest[-1] if rest else None


def allows(patterns: Sequence[RequestPattern], readings: Readings) -> bool:
    """Return whether every reading is covered by one of the patterns. Raise `Ambiguous` for a body that is unsafe."""
    if len(readings.paths) > 1:
        # The author who wrote %2F has accepted both of its readings, but only for a request that has it there too.
        named = (pattern for pattern in patterns if pattern.covers_path(readings.as_sent))
        patterns = [*patterns, *(form for pattern in named for form in pattern.decoded())]
    # Where POST is allowed, the sandbox can already send this path a body of its choice.
    if readings.is_get_with_body and not _cover_all(patterns, {"POST"}, readings.paths):
        raise Ambiguous("a GET may have a body only where POST is allowed too, as it could be read as another request")
    return _cover_all(patterns, readings.methods, readings.paths)


def _cover_all(patterns: Sequence[RequestPattern], methods: Set[str], paths: Set[Segments]) -> bool:
    for method in methods:
        for path in paths:
            for pattern in patterns:
                if pattern.covers(method, path):
                    break
            else:
                return False
    return True


def parse_request_pattern(text: str) -> RequestPattern:
    if not (match := _PATTERN.fullmatch(text)):
        raise ValueError('write a method and a path, as in "GET /repos/acme/**"')
    if re.search(r"[?#;]", match[2]):
        raise ValueError("only the path is matched: leave out the query, and anything after ; or #")
    segments = tuple(map(unquote, _split(match[2])))
    if any("**" in segment and segment != "**" for segment in segments):
        raise ValueError("** stands for whole segments, so it goes between slashes")
    if any(segment in (".", "..") for segment in split_again(segments)) or "" in segments[:-1]:
        raise ValueError("write the path plainly, with no dot segment or doubled slash")
    return RequestPattern(() if match[1] == "*" else tuple(sorted(re.split(r"\s*[,|]\s*", match[1].upper()))), segments)


def _fits_run(segments: Segments, wanted: Segments) -> bool:
    return segments == wanted or all(map(fits_segment, segments, wanted))


def fits_segment(segment: str, wanted: str) -> bool:
    if "*" not in wanted:
        return segment == wanted
    if wanted == "*":
        return segment != ""
    if "/" in wanted:
        parts, wanted_parts = segment.split("/"), wanted.split("/")
        return len(parts) == len(wanted_parts) and all(map(fits_segment, parts, wanted_parts))
    return segment != "" and is_like(segment, wanted)


def lower_case(text: str) -> str:
    """Change only ASCII letters, since origins disagree on the rest."""
    return text.translate(_TO_LOWER)


def split_again(segments: Segments) -> Segments:
    """Return the segments that an origin sees if it decodes a path before it splits it."""
    return tuple("/".join(segments).split("/"))


def _merge_slashes(segments: Segments) -> Segments:
    return (*filter(None, segments[:-1]), segments[-1])


def _split(path: str) -> Segments:
    """Split a path into segments. npm writes @scope/name as @scope%2Fname, which always counts as two."""
    return tuple(_SCOPED_PACKAGE.sub(r"/\1/", path).split("/")[1:])


def _path_readings(path: str) -> tuple[set[Segments], Segments]:
    """Return every reading of a path, and the one that takes it as it was sent."""
    if not path.startswith("/") or "#" in path or len(path) > _MAX_PATH:
        raise Ambiguous(f"its path does not start with a slash, has a fragment, or is over {_MAX_PATH} characters")
    if _PLAIN_PATH.fullmatch(path):
        segments = tuple(path[1:].split("/"))
        return {segments}, segments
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
    readings |= set(map(_merge_slashes, readings))
    if any(segment.strip() in (".", "..") for reading in readings for segment in reading):
        raise Ambiguous("its path has a dot segment")
    return readings, once
