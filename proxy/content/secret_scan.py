"""Finding secrets in a stream of bytes, as they are and in base64, hex, percent-encoding and gzip.

Hyperscan looks for the shapes' anchors, in every one of those spellings, in a single pass. Only the text around a hit
is decoded and held to the shape's whole pattern. Each block is scanned with the end of the one before it, so it makes
no difference where the stream is cut.

The shapes are public. The proxy's own secrets have no anchors, since what followed from a hit would tell a sandbox that
its guess begins one: `secret_search.py` finds them only whole.
"""

import binascii
import itertools
import re
import zlib
from base64 import b64encode
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Sequence
from contextlib import suppress
from enum import Enum, auto
from functools import cache
from typing import Any, NamedTuple

import hyperscan
from msgspec import Struct

from egressgate.proxy.content.errors import ContentTooLarge
from egressgate.proxy.content.escapes import as_shown
from egressgate.proxy.content.secret_search import SecretSearch
from egressgate.proxy.policy.terms import SecretKind
from egressgate.proxy.policy.terms import SecretKind as Kind

CUT = b"\0cut\0"
"""This goes where a text was cut. A key just after it cannot be judged, so the cutter must have seen that one whole."""
_AFTER_A_CUT, _LONGEST_LEAD = len(CUT) + 32, 64

MAX_EXPANSION = 200
_SHORTEST = 8
"""A shorter secret would be found by chance."""
_BLOCK = 2**16
_BEFORE, _AFTER = 256, 1024
"""How far a match, in its longest spelling, reaches on each side of its anchor."""
_ANCHOR = 6
_LINE_BREAKS = (b"\n", b"\r\n", b"\\n")
_GZIP = b"\x1f\x8b\x08"
_COULD_GO_ON = re.compile(rb"[!#-~\r\n]*")
_OTHER_ESCAPES = {byte: (b"\\%c" % byte,) for byte in b'/"\\'} | {ord(" "): (b"+",)}
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_NOT_BASE64 = re.compile(rb"[^\w+/-]+")
_NOT_HEX = re.compile(rb"[^0-9a-fA-F]+")


class Shape(Struct, frozen=True):
    """What keys look like: the prefixes and lengths that their vendors give them.

    A shape's pattern takes as little of a key as is enough to know it, since the rest may not have arrived yet. Its
    `rest` takes the remainder, so that all of it can be overwritten.
    """

    kind: Kind
    anchors: tuple[bytes, ...]
    """Every key has one of these, at or near its start."""
    lead: re.Pattern[bytes]
    """What must come before the anchor."""
    pattern: re.Pattern[bytes]
    """It takes an anchor, and its one group has what follows."""
    rest: re.Pattern[bytes]
    is_labelled: bool
    """Whether the anchor is the name of a setting, and so no part of the key."""

    def keys_in(self, text: bytes) -> Iterator[tuple[int, int]]:
        """Yield where each key begins, and how far it takes to know it."""
        for match in self.pattern.finditer(text, _AFTER_A_CUT if text.startswith(CUT) else 0):
            if lead := self.lead.search(text, max(match.start() - _LONGEST_LEAD, 0), match.start()):
                start, end = match.start(1) if self.is_labelled else lead.start(), match.end(1)
                if self.kind is Kind.PRIVATE_KEY or not _PLACEHOLDER.search(text, start, end):
                    yield start, end


_ALNUM, _URL_SAFE, _BASE64 = "[A-Za-z0-9]", r"[\w-]", "[A-Za-z0-9+/]"
_MORE_ALNUM, _MORE_BASE64, _MORE_DOTTED = f"{_ALNUM}*+", f"{_BASE64}*+={{0,2}}", rf"(?:\.?{_URL_SAFE}++)*+"
_NOT_WORDS = "(?=[a-z_-]{0,39}[A-Z0-9])"

_BOUNDARY = rf"(?<!{_ALNUM}{{2}})(?<!{_URL_SAFE}{{24}})"
"""A key begins neither inside a word nor deep in encoded data. One letter may be a length, as in protobuf."""

_LINE_NUMBER = r"\d{1,6}(?:[\t:|-]|\xe2\x86\x92)"
_PATH = r"[\w./-]{1,100}"
_FILE_NAME = rf"(?<=\n)(?:{_PATH}-\d{{1,6}}-|{_PATH}:|{_PATH}-(?={_BASE64}{{16}}))"
_KEY_HEADER = r"(?:Proc-Type|DEK-Info|Version|Comment):[ +][^\n]{0,100}\n"
_GAP = rf"(?:[\s\"'+,#*>|\\-]|//|{_KEY_HEADER}|{_FILE_NAME}|{_LINE_NUMBER}){{0,200}}+"
"""What lies between the lines of a private key in source code, a diff, a numbered listing or the output of grep."""
_TO_THE_FOOTER = r"(?:[^-]++|-(?!----))*+-++END[ +A-Z0-9]{0,40}-{0,5}"
_TO_THE_LAST_LINE = rf"{_MORE_BASE64}(?:{_GAP}{_BASE64}{{16}}{_MORE_BASE64})*+(?:\s*+{_BASE64}++=*+(?=\s*+\Z))?"
NEXT_LINE = rf"\r?\n[ \t]*+(?:{_LINE_NUMBER})?".encode()
"""What lies between the lines of wrapped base64 or hex."""


def _shape(
    kind: Kind, anchors: str, after: str, rest: str = f"{_URL_SAFE}*+", *, before: str = _BOUNDARY, sign: str = ""
) -> Shape:
    """`sign` stands between a setting's name and its value."""
    pattern = f"(?:{'|'.join(map(re.escape, anchors.split()))})(?={sign}({after}))"
    lead, whole, more = (re.compile(each.encode()) for each in (rf"{before}\Z", pattern, rest))
    return Shape(kind, tuple(anchors.encode().split()), lead, whole, more, is_labelled=bool(sign))


_ASSIGNMENT = r"[\"']?[ \t+]{0,20}[=:](?:[ \t]{1,20}|\+??)[\"']?"
_AWS_SECRET = rf"(?![0-9a-f]{{40}}){_BASE64}{{40}}"
_NOT_IN_A_LINK = "(?<![Aa]mz-[Cc]redential=)(?<![?&;]AWSAccessKeyId=)"
"""A presigned link names the key that signed it, and is made to be handed on."""
_GITLAB = "glpat- gldt- glrt- glrtr- glptt- gloas- glcbt- glft- glimt- glagent- glsoat- glffct-"

WELL_KNOWN = (
    # A header alone is no key, since programs that read keys have it too.
    _shape(
        Kind.PRIVATE_KEY,
        "KEY----- BLOCK-----",
        f"{_GAP}{_BASE64}{{48}}",
        f"{_TO_THE_FOOTER}|{_TO_THE_LAST_LINE}",
        before="-{0,5}BEGIN[ +A-Z0-9]{0,20}PRIVATE[ +](?:KEY[ +])?",
    ),
    _shape(Kind.AGE_KEY, "AGE-SECRET-KEY-", "(?:PQ-)?1[0-9A-Z]{58}", _MORE_ALNUM, before=""),
    _shape(Kind.ANTHROPIC_KEY, "sk-ant-", rf"[a-z]{{2,8}}\d\d-{_URL_SAFE}{{40}}"),
    _shape(Kind.AWS_ACCESS_KEY, "AKIA ASIA", "[A-Z0-9]{16}(?=[^A-Z0-9])", "", before=f"{_BOUNDARY}{_NOT_IN_A_LINK}"),
    _shape(
        Kind.AWS_ACCESS_KEY,
        "ECRET_ACCESS_KEY t_access_key tAccessKey",
        f"{_AWS_SECRET}(?=[^A-Za-z0-9+/])",
        "",
        before="",
        sign=_ASSIGNMENT,
    ),
    _shape(Kind.AZURE_STORAGE_KEY, "AccountKey", f"{_BASE64}{{86}}", _MORE_BASE64, before="", sign=_ASSIGNMENT),
    # A long-term key is base64 of USER-at-ACCOUNT:SECRET, and a short-term one is base64 of a presigned link.
    _shape(Kind.BEDROCK_KEY, "ABSK", f"{_BASE64}{{0,90}}?(?:LWF0L|1hdC|tYXQt){_BASE64}{{60}}", _MORE_BASE64),
    _shape(Kind.BEDROCK_KEY, "key-YmVkcm9jay5", f"{_BASE64}{{100}}", _MORE_BASE64, before="bedrock-api-"),
    _shape(Kind.DIGITALOCEAN_TOKEN, "dop_v1_ doo_v1_ dor_v1_", "[0-9a-f]{64}", _MORE_ALNUM),
    _shape(Kind.DOCKER_TOKEN, "dckr_pat_ dckr_oat_", f"{_URL_SAFE}{{27}}"),
    _shape(Kind.ENTRA_SECRET, "7Q~ 8Q~", r"[\w.~-]{31}", r"[\w.~-]{0,3}", before=rf"{_BOUNDARY}[\w.~-]{{3}}"),
    _shape(Kind.GITHUB_TOKEN, "ghp_ gho_ ghu_ ghs_ ghr_", f"{_ALNUM}{{36}}", _MORE_ALNUM),
    _shape(Kind.GITHUB_TOKEN, "ghs_", r"\d{1,12}_eyJ[\w.-]{60}", _MORE_DOTTED),
    _shape(Kind.GITHUB_TOKEN, "github_pat_", f"{_ALNUM}{{22}}_?{_ALNUM}{{40}}", _MORE_ALNUM),
    _shape(Kind.GITLAB_TOKEN, _GITLAB, f"(?=[a-z_-]{{0,19}}[A-Z0-9]){_URL_SAFE}{{20}}", _MORE_DOTTED),
    _shape(Kind.GOOGLE_API_KEY, "AIzaSy", f"{_URL_SAFE}{{33}}"),
    _shape(Kind.GOOGLE_API_KEY, "AQ.", f"(?={_URL_SAFE}{{0,49}}[a-z]){_NOT_WORDS}{_URL_SAFE}{{50}}"),
    _shape(Kind.GOOGLE_OAUTH, "GOCSPX-", f"{_URL_SAFE}{{28}}"),
    _shape(Kind.GOOGLE_OAUTH, "ya29.", r"[\w.-]{60}", _MORE_DOTTED),
    _shape(Kind.GROQ_KEY, "gsk_", f"{_ALNUM}{{52}}", _MORE_ALNUM),
    _shape(Kind.HUGGINGFACE_TOKEN, "hf_", f"{_ALNUM}{{34}}(?=[^A-Za-z0-9])", "", before=rf"(?<!\w){_BOUNDARY}"),
    _shape(Kind.NPM_TOKEN, "npm_", f"{_ALNUM}{{36}}", _MORE_ALNUM),
    _shape(Kind.OPENAI_KEY, "sk-proj- sk-svcacct- sk-admin-", f"{_NOT_WORDS}{_URL_SAFE}{{40}}"),
    _shape(Kind.OPENAI_KEY, "T3BlbkFJ", f"{_ALNUM}{{20}}", _MORE_ALNUM, before=f"sk-{_ALNUM}{{20}}"),
    _shape(Kind.OPENROUTER_KEY, "sk-or-v1-", "[0-9a-f]{64}", _MORE_ALNUM),
    _shape(Kind.PYPI_TOKEN, "pypi-AgE", f"{_URL_SAFE}{{60}}"),
    _shape(Kind.SENDGRID_KEY, "SG.", rf"{_URL_SAFE}{{22}}\.{_URL_SAFE}{{43}}"),
    _shape(Kind.SLACK_TOKEN, "xoxb- xoxp- xoxe- xapp-", r"\d[A-Za-z0-9-]{38}", before=rf"{_BOUNDARY}(?:xoxe\.)?"),
    _shape(
        Kind.SLACK_WEBHOOK,
        "slack.com/",
        rf"(?:services|workflows|triggers)/[TE][A-Z0-9]{{8,12}}/(?:[A-Z0-9]{{9,20}}/){{1,2}}{_ALNUM}{{24}}",
        _MORE_ALNUM,
        before=r"hooks\.",
    ),
    _shape(Kind.STRIPE_KEY, "sk_live_ rk_live_", f"{_ALNUM}{{24}}", _MORE_ALNUM),
    # `hvs.` could also be an object, with a method's name after it.
    _shape(Kind.VAULT_TOKEN, "hvs. hvb. hvr.", f"(?=[a-z_-]{{0,23}}[A-Z0-9]){_URL_SAFE}{{24}}", _MORE_DOTTED),
    _shape(Kind.XAI_KEY, "xai-", f"{_ALNUM}{{80}}", _MORE_ALNUM),
)
_PLACEHOLDER = re.compile(rb"EXAMPLE|x{8}|X{8}|0{12}|(?i:abcdefgh)|(?:AKIA|ASIA).{0,12}AAAA")
"""A match with this in it is a manual's example, a made-up key, or a chance run in encoded data."""
BESIDE_AN_AWS_KEY = re.compile(
    rf"(?<!{_BASE64})(?:{_AWS_SECRET}(?![A-Za-z0-9+/=])|(?![0-9a-f]{{100}}){_BASE64}{{100}}{_MORE_BASE64})".encode()
)
"""The secret half of an AWS key, and a session token. Only the key's id nearby tells them from other data."""

_VENDORS = {
    Kind.ANTHROPIC_KEY: ("anthropic.com", "claude.com", "claude.ai"),
    Kind.GITHUB_TOKEN: ("github.com", "githubcopilot.com"),
    Kind.GOOGLE_API_KEY: ("googleapis.com",),
    Kind.GOOGLE_OAUTH: ("googleapis.com",),
    Kind.GROQ_KEY: ("groq.com",),
    Kind.HUGGINGFACE_TOKEN: ("huggingface.co",),
    Kind.OPENAI_KEY: ("openai.com", "chatgpt.com"),
    Kind.OPENROUTER_KEY: ("openrouter.ai",),
    Kind.XAI_KEY: ("x.ai",),
}


def issued_by(host: str) -> set[Kind]:
    """Return the kinds of key with which an agent signs in to a model provider's host."""
    return {kind for kind, domains in _VENDORS.items() if any(f".{host}".endswith(f".{each}") for each in domains)}


class Spelling(Enum):
    TEXT = auto()
    BASE64 = auto()
    HEX = auto()


class Shapes:
    """Some shapes, compiled, and perhaps the proxy's own secrets. Only one thread may search with them."""

    def __init__(self, shapes: Iterable[Shape], secrets: SecretSearch | None = None) -> None:
        self.secrets = secrets
        self.meanings: list[tuple[Shape, Spelling] | None] = [None]
        """What each literal stands for, by its id. The first is the start of a gzip file."""
        literals, flags = [_GZIP], [0]
        for shape in shapes:
            for literal, spelling, any_case in {each for anchor in shape.anchors for each in _spellings(anchor)}:
                self.meanings.append((shape, spelling))
                literals.append(literal)
                flags.append(hyperscan.HS_FLAG_CASELESS * any_case)
        self._database = hyperscan.Database(mode=hyperscan.HS_MODE_BLOCK)
        self._database.compile(literals, ids=list(range(len(literals))), flags=flags, literal=True)

    def hits(self, text: bytes) -> list[tuple[int, int]]:
        """Return the id and the end of each literal in the text."""
        found: list[tuple[int, int]] = []
        self._database.scan(text, lambda id, start, end, flags, context: found.append((id, end)))
        return found


@cache
def well_known() -> Shapes:
    return Shapes(WELL_KNOWN)


def compile_secrets(secrets: Iterable[str]) -> Shapes:
    sought = [secret for secret in secrets if len(secret) >= _SHORTEST]
    return Shapes((), SecretSearch(sought, joins_lines=True) if sought else None)


class Place(Struct, frozen=True):
    """A stretch of a text that has anchors in one spelling, and the shapes whose anchors they are."""

    start: int
    end: int
    spelling: Spelling
    suspects: Collection[Shape]

    @property
    def cost(self) -> int:
        return _BLOCK * len(self.suspects)

    def shapes_in(self, text: bytes) -> list[Shape]:
        """Return the suspects of which there is a key here."""
        window = CUT * (self.start > 0) + text[self.start : self.end]
        plain = as_shown(window).text
        views = {window, plain} if self.spelling is Spelling.TEXT else decoded(plain, self.spelling)
        return [shape for shape in self.suspects if any(any(shape.keys_in(view)) for view in views)]


class Anchors(NamedTuple):
    places: list[Place]
    gzip_files: list[int]
    """Where such files may start."""
    last: int
    """Where the last anchor ends, or 0."""


def anchors_in(text: bytes, compiled: Sequence[Shapes], exempt: Collection[SecretKind]) -> Anchors:
    cells: dict[tuple[int, Spelling], list[tuple[int, Shape]]] = {}
    files, last = [], 0
    for shapes in compiled:
        for id, end in shapes.hits(text):
            if (meaning := shapes.meanings[id]) is None:
                files.append(end - len(_GZIP))
            elif meaning[0].kind not in exempt:
                cells.setdefault((end // _AFTER, meaning[1]), []).append((end, meaning[0]))
                last = max(last, end)
    places = []
    for (_, spelling), hits in cells.items():
        ends, suspects = zip(*hits, strict=True)
        places.append(Place(max(min(ends) - _BEFORE, 0), max(ends) + _AFTER, spelling, dict.fromkeys(suspects)))
    return Anchors(places, files, last)


class _GzipFile(Struct, frozen=True):
    library: Any
    search: "StreamScan"


class StreamScan:
    """One stream. `on_find` hears the kind of each secret, perhaps more than once, and may raise."""

    def __init__(
        self,
        shapes: Sequence[Shapes],
        exempt: Collection[SecretKind],
        on_find: Callable[[SecretKind], object],
        *,
        opens_gzip: bool = True,
    ) -> None:
        self.size = 0
        """How many bytes have been scanned, with those that came out of gzip files."""
        self._shapes, self._exempt, self._on_find, self._opens_gzip = shapes, exempt, on_find, opens_gzip
        self._secrets = next((each.secrets for each in shapes if each.secrets), None)
        self._tail = self._open_end = b""
        self._is_unsettled = False
        self._file: _GzipFile | None = None

    @property
    def reach(self) -> int:
        """How many of the last bytes could always be the first part of one of the proxy's own secrets."""
        return self._secrets.reach if self._secrets else 0

    @property
    def is_unsettled(self) -> bool:
        """Whether the last bytes begin as a well-known key does, and so should not be passed on yet."""
        return self._is_unsettled or (self._file is not None and self._file.search.is_unsettled)

    def feed(self, data: bytes) -> Iterator[int]:
        """Scan the data. After each step, yield its cost as the number of plain bytes that would take as long."""
        for start in range(0, len(data), _BLOCK):
            text, known = self._tail + data[start : start + _BLOCK], len(self._tail)
            self._tail = text if len(text) <= _BEFORE + _AFTER else CUT + text[-_BEFORE - _AFTER :]
            self.size += len(text) - known
            yield self._look_for_secrets(text[known:])
            files = yield from self._look(text)
            if self._opens_gzip:
                yield from self._open_files(text, known, files)

    def finish(self) -> None:
        if self._file:
            self._file.search.finish()
        if self._is_unsettled:
            list(self._look(self._tail + b"\n"))
        self._is_unsettled, self._file = False, None

    def scan_whole(self, text: bytes) -> None:
        """Scan a short text that stands alone, such as a head."""
        self._look_for_secrets(text)
        list(self._look(text + b"\n"))

    def _look_for_secrets(self, data: bytes) -> int:
        """Return the cost."""
        if not self._secrets or SecretKind.PROXY_SECRET in self._exempt:
            return 0
        spans, work = self._secrets.find(text := self._open_end + data)
        if spans:
            self._on_find(SecretKind.PROXY_SECRET)
        self._open_end = self._secrets.open_end(text)
        return work + len(text) - len(data)

    def _look(self, text: bytes) -> Generator[int, None, list[int]]:
        """Return where gzip files may start."""
        places, files, last = anchors_in(text, self._shapes, self._exempt)
        yield len(text)
        for place in places:
            for shape in place.shapes_in(text):
                if shape.kind not in self._exempt:
                    self._on_find(shape.kind)
            yield place.cost
        self._is_unsettled = bool(last and last + _AFTER > len(text) and _COULD_GO_ON.fullmatch(text, last))
        return files

    def _open_files(self, text: bytes, at: int, starts: list[int]) -> Iterator[int]:
        """Scan the gzip files in the text, which is new from `at`. What only looked like one soon fails."""
        done = 0
        if self._file:
            done = yield from self._inflate(self._file, text, at)
        for start in sorted(set(starts)):
            if not self._file and start >= done and start + len(_GZIP) > at:
                search = StreamScan(self._shapes, self._exempt, self._on_find, opens_gzip=False)
                self._file = _GzipFile(zlib.decompressobj(zlib.MAX_WBITS + 16), search)
                done = yield from self._inflate(self._file, text, start)

    def _inflate(self, file: _GzipFile, text: bytes, at: int) -> Generator[int, None, int]:
        """Return where the next file may start. This one is dropped if it has ended or failed."""
        rest = text[at:]
        yield _BLOCK
        with suppress(zlib.error):
            while not file.library.eof and (piece := file.library.decompress(rest, _BLOCK)):
                self.size += len(piece)
                yield from file.search.feed(piece)
                rest = file.library.unconsumed_tail
            if not file.library.eof:
                return len(text)
            at = len(text) - len(file.library.unused_data)
        file.search.finish()
        self._file = None
        return at


def find(text: bytes, shapes: Sequence[Shapes]) -> SecretKind | None:
    """Return the kind of the first secret in a short text."""
    found: list[SecretKind] = []
    StreamScan(shapes, (), found.append).scan_whole(text)
    return found[0] if found else None


def check_expansion(received: int, scanned: int, free: int) -> None:
    if scanned > free + MAX_EXPANSION * received:
        raise ContentTooLarge(f"it expands to more than {MAX_EXPANSION} times its size")


def _spellings(anchor: bytes) -> Iterator[tuple[bytes, Spelling, bool]]:
    """Yield each literal that an anchor may become, with its spelling and whether its case may differ."""
    anchor = anchor[:_ANCHOR]
    yield anchor, Spelling.TEXT, False
    forms = [(bytes([byte]), b"%%%02x" % byte, *_OTHER_ESCAPES.get(byte, ())) for byte in anchor]
    for count in range(1, len(anchor) + 1):  # The first byte that is escaped, and enough on each side to be rare.
        for escaped, *following in itertools.product(forms[count - 1][1:], *forms[count : max(count + 1, 3)]):
            yield anchor[: count - 1] + escaped + b"".join(following), Spelling.TEXT, True
    yield from ((literal, Spelling.HEX, True) for literal in _wrapped(anchor[:4].hex().encode(), step=2))
    for shift in range(3):
        # Only the characters that depend on the anchor alone, and not on its neighbours.
        letters = b64encode(bytes(shift) + anchor)[-(-shift * 4 // 3) : (shift + len(anchor)) * 4 // 3]
        for alphabet in (letters, letters.replace(b"+", b"-").replace(b"/", b"_")):
            yield from ((literal, Spelling.BASE64, False) for literal in _wrapped(alphabet, step=1))


def _wrapped(literal: bytes, step: int) -> Iterator[bytes]:
    """Yield the literal, and what it becomes if a line ends inside it."""
    yield literal
    for at, line_break in itertools.product(range(step, len(literal), step), _LINE_BREAKS):
        yield literal[:at] + line_break + literal[at:]


def decoded(plain: bytes, spelling: Spelling) -> list[bytes]:
    """Return each way to decode base64 or hex. Where a run starts is not known, so every alignment is tried."""
    joined = plain.translate(None, b"\r\n") + b" "  # What parts two runs becomes zeros, which part two words.
    if spelling is Spelling.HEX:
        digits = _NOT_HEX.sub(b"00", joined)
        return [binascii.a2b_hex(digits[at : len(digits) - (len(digits) - at) % 2]) for at in range(2)]
    letters = _NOT_BASE64.sub(b"AAAA", joined).translate(_FROM_URL_SAFE)
    return [binascii.a2b_base64(letters[at : len(letters) - (len(letters) - at) % 4]) for at in range(4)]
