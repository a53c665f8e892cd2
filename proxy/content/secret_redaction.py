"""Overwriting the secrets in a request's body, for `scan: redact`.

A body is cut into passages, such as JSON's strings. What becomes of a passage depends on nothing outside it, so a
conversation's history comes out the same in each turn. Every byte that is not overwritten stays as it was sent.

Nothing here lets a secret pass. One that cannot be overwritten is left whole, for the scan that follows to refuse.
The generators yield the cost of each step, as `StreamScan.feed` does.
"""

import json
import re
from collections.abc import Collection, Generator, Iterable, Iterator, Sequence
from contextlib import suppress
from enum import Enum, auto
from itertools import takewhile
from urllib.parse import parse_qs

from msgspec.structs import replace

from egressgate.proxy.content import strict_json
from egressgate.proxy.content.errors import ContentTooLarge, Unreadable
from egressgate.proxy.content.escapes import as_shown
from egressgate.proxy.content.masking import merged
from egressgate.proxy.content.secret_scan import (
    Place,
    Shapes,
    Spelling,
    StreamScan,
    anchors_in,
    check_expansion,
    decoded,
)
from egressgate.proxy.content.secret_search import SecretSearch, Span
from egressgate.proxy.content.secret_shapes import BESIDE_AN_AWS_KEY, CUT, NEXT_LINE, Shape
from egressgate.proxy.policy.terms import MARKER, SecretKind

type FoundSecret = tuple[int, int, SecretKind]

MOST_SECRETS = 10_000
WELL_KNOWN_KINDS = frozenset(SecretKind) - {SecretKind.PROXY_SECRET}
_BLOCK = 2**16
_OVERLAP = 2**12
"""Blocks share this many bytes, which is more than a place takes."""
_READ, _LONGEST = 2**14, 2**20
"""How much is read to find where a secret ends: at first, and at most."""
_NEAR = 2048
_COST_OF_A_PASSAGE, _COST_OF_READING = 2**13, 64
_LARGEST_TOKEN_REQUEST = 2**14
_STRING = re.compile(rb'"((?:[^"\\]++|\\.)*+)"')
_FIELD = re.compile(rb"([^&]+)")
_RUN = re.compile(rb"[\w+/-]{16,}+(?:(?<=[\w+/-]{32})%s[\w+/-]++)*+={0,2}" % NEXT_LINE)
_HALF_AN_ESCAPE = re.compile(rb"(?:\\+(?:u[0-9a-fA-F]{0,3})?|%[0-9a-fA-F]?)\Z")
_ENCRYPTED = ("encrypted_content", "encrypted_index", "thoughtSignature", "thought_signature")
_HISTORIES = ("messages", "input", "contents")
_DATA_URL = re.compile(r"data:[\w.+/-]*;base64,")


class Syntax(Enum):
    JSON = auto()
    FORM = auto()
    TEXT = auto()


def syntax_of(media_type: str) -> Syntax | None:
    """Return None for a type in which a marker could do damage, such as an archive's or protobuf's."""
    if media_type == "application/x-www-form-urlencoded":
        return Syntax.FORM
    if media_type.startswith(("application/grpc", "application/connect")):
        return None
    if media_type == "application/json" or media_type.endswith("+json"):
        return Syntax.JSON
    return Syntax.TEXT if media_type.startswith("text/") else None


def is_token_request(body: bytes) -> bool:
    """Return whether a body asks an OAuth server to refresh, exchange or revoke a token."""
    if len(body) > _LARGEST_TOKEN_REQUEST:
        return False
    try:
        fields = strict_json.load(body)
    except Unreadable:
        fields = {name: values[0] for name, values in parse_qs(body.decode("latin-1")).items()}
    is_flat = isinstance(fields, dict) and not any(isinstance(each, dict | list) for each in fields.values())
    return is_flat and ("grant_type" in fields or "token_type_hint" in fields)


def has_secret(
    body: bytes, shapes: Sequence[Shapes], exempt: Collection[SecretKind], limit: int
) -> Generator[int, None, bool]:
    found: set[SecretKind] = set()
    search = StreamScan(shapes, exempt, found.add)
    for work in search.feed(body):
        if found:
            return True
        check_expansion(len(body), search.size, limit)
        yield work
    search.finish()
    return bool(found)


def passages(body: bytes, syntax: Syntax) -> list[Span]:
    """Return the parts of a body that may be overwritten. One that is not what its type says has none."""
    with suppress(Unreadable):  # Clients such as curl send JSON under other types too.
        sealed = set(_sealed(strict_json.load(body)))
        return [match.span(1) for match in _STRING.finditer(body) if not (sealed and json.loads(match[0]) in sealed)]
    try:
        body.decode()
    except UnicodeDecodeError:
        return []
    if syntax is Syntax.FORM and body.count(b"&") < strict_json.MAX_STRUCTURE:
        return [match.span() for match in _FIELD.finditer(body)]
    return [(0, len(body))] if syntax is Syntax.TEXT else []


def without_signed(body: bytes) -> bytes | None:
    """Return a copy of a model's request without what its provider signed or encrypted, or None if it has no such part.

    A key there tells the provider nothing new, and to refuse it would end the conversation. Only the model's own turns
    count, since a tool's result may have the same form.
    """
    with suppress(Unreadable):
        if signed := {text for turn in _models_turns(strict_json.load(body)) for text in _sealed(turn, files=False)}:
            return _STRING.sub(lambda match: b'""' if json.loads(match[0]) in signed else match[0], body)
    return None


def redact(
    body: bytes, spans: Sequence[Span], shapes: Sequence[Shapes], exempt: Collection[SecretKind]
) -> Generator[int, None, tuple[bytes, set[SecretKind]]]:
    """Return a body with a marker in place of each secret in these passages, and the kinds of those secrets."""
    findings: set[FoundSecret] = set()
    for start, end in spans:
        passage = body[start:end]
        for step in _findings(passage, shapes, exempt):
            if isinstance(step, int):
                yield step
                continue
            left, right, kind = step
            half = _HALF_AN_ESCAPE.search(passage, max(left - 64, 0), left)
            findings.add((start + (half.start() if half else left), start + right, kind))
            if len(findings) > MOST_SECRETS:
                raise ContentTooLarge(f"it holds over {MOST_SECRETS:,} secrets")
    edges = [0, *(edge for span in merged(each[:2] for each in findings) for edge in span), len(body)]
    kept = (body[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True))
    return MARKER.join(kept), {kind for _, _, kind in findings}


def _models_turns(request: object) -> Iterator[object]:
    for history in map(request.get, _HISTORIES) if isinstance(request, dict) else ():
        for turn in history if isinstance(history, list) else ():
            match turn:
                case {"role": "assistant" | "model"} | {"type": "reasoning" | "compaction"}:
                    yield turn


def _sealed(value: object, *, files: bool = True) -> Iterator[object]:
    """Yield the strings that a provider has signed or encrypted and, with `files`, those that are attached files."""
    if files and isinstance(value, str) and _DATA_URL.match(value):
        yield value
    elif isinstance(value, list):
        for item in value:
            yield from _sealed(item, files=files)
    elif isinstance(value, dict):
        is_signed = value.get("signature") and ("thinking" in value or "text" in value)
        is_opaque = value.get("type") == "redacted_thinking" or (files and value.get("type") == "base64")
        for key, item in value.items():
            if isinstance(item, str) and (is_signed or is_opaque or key in _ENCRYPTED):
                yield item
            else:
                yield from _sealed(item, files=files)


def _findings(passage: bytes, shapes: Sequence[Shapes], exempt: Collection[SecretKind]) -> Iterator[FoundSecret | int]:
    yield _COST_OF_A_PASSAGE
    for each in shapes:
        if each.secrets:
            yield from _own_secrets(passage, each.secrets)
    text = passage + b"\n"  # Some keys are known by what follows them.
    covered = (0, 0)  # A long run may hold many keys, and is read once.
    for offset in range(0, len(passage), _BLOCK):
        start = max(offset - _OVERLAP, 0)
        block = text[start : offset + _BLOCK + 1]
        yield len(block)
        for place in anchors_in(block, shapes, exempt).places:
            place = replace(place, start=start + place.start, end=start + place.end)
            if covered[0] <= place.start and place.end <= covered[1]:
                continue
            yield place.cost
            for shape in place.shapes_in(text):
                spans = yield from _whole_keys(text, place, shape)
                covered = max([covered, *spans], key=lambda span: span[1])
                yield from ((left, min(right, len(passage)), shape.kind) for left, right in spans)


def _own_secrets(passage: bytes, search: SecretSearch) -> Iterator[FoundSecret | int]:
    """Only a whole secret is found, so nothing that follows shows how nearly a guess matches one."""
    open_end = b""
    for offset in range(0, len(passage), _BLOCK):
        text, start = open_end + passage[offset : offset + _BLOCK], offset - len(open_end)
        spans, work = search.find(text)
        yield from ((start + left, start + right, SecretKind.PROXY_SECRET) for left, right in spans)
        yield len(text) + work
        open_end = search.open_end(text)


def _whole_keys(text: bytes, place: Place, shape: Shape) -> Generator[int, None, list[Span]]:
    """Return the keys of a shape that begin in a place, reading on until each has ended."""
    start = max(place.start - _NEAR * (shape.kind is SecretKind.AWS_ACCESS_KEY), 0)
    cut, size = CUT * (start > 0), _READ
    while True:
        window, shift = cut + text[start : start + size], start - len(cut)
        found = _spans_in(window, shape, place.spelling, until=place.end - shift)
        spans = [(max(shift + left, start), shift + right) for left, right in found]
        yield _COST_OF_READING * len(window)
        if start + size >= len(text) or all(end + _NEAR < start + size for _, end in spans):
            return spans
        if (size := 2 * size) > _LONGEST:
            raise ContentTooLarge("it holds a secret in more than 1 MiB of encoded data")


def _spans_in(window: bytes, shape: Shape, spelling: Spelling, until: int) -> Iterator[Span]:
    """Yield each key that begins before an offset. For an encoded key, yield the whole run that holds it."""
    text, position = as_shown(window)

    def early(spans: Iterable[Span]) -> list[Span]:
        return list(takewhile(lambda span: position(span[0]) < until, spans))

    if spelling is Spelling.TEXT:
        # An escape may be a false one, as in a path on Windows.
        yield from (span for span in _keys(window, shape) if span[0] < until)
        spans = early(_keys(text, shape))
    else:
        runs = early(match.span() for match in _RUN.finditer(text))
        spans = [(left, right) for left, right in runs if _encodes(text[left:right], shape, spelling)]
    if spans and shape.kind is SecretKind.AWS_ACCESS_KEY:
        others = [match.span() for match in BESIDE_AN_AWS_KEY.finditer(text)]
        spans += [other for other in others if spans[0][0] - _NEAR < other[0] < spans[-1][1] + _NEAR]
    yield from ((position(left), position(right)) for left, right in spans)


def _keys(text: bytes, shape: Shape) -> Iterator[Span]:
    covered = 0
    for start, known in shape.keys_in(text):
        if known > covered and (rest := shape.rest.match(text, known)):
            covered = rest.end()
            yield start, covered


def _encodes(run: bytes, shape: Shape, spelling: Spelling) -> bool:
    return any(any(shape.keys_in(view + b"\n")) for view in decoded(re.sub(NEXT_LINE, b"", run), spelling))
