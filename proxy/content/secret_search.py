"""Finding the proxy's own secrets in a text: as they are, in base64 and in hex, and each of those escaped.

Only a whole secret is ever found. No step here is taken or left out because a text holds a part of one: escapes are
undone without regard to the secrets, and the search cannot tell a near miss from any other text.
"""

import hmac
import os
import string
from base64 import b64encode
from collections.abc import Collection, Iterator, Sequence
from functools import cache
from typing import NamedTuple

import hyperscan
from cryptography.hazmat.primitives.ciphers import Cipher
from cryptography.hazmat.primitives.ciphers.algorithms import AES
from cryptography.hazmat.primitives.ciphers.modes import ECB

from egressgate.proxy.content.escapes import LONGEST_ESCAPE, OFTEN_ESCAPED, PRINTABLE, Patterns, unescaper

type Span = tuple[int, int]

_BLOCK = 16
_SHORTEST_REACH = 1024
_COST_OF_UNESCAPING = 16
_LONGEST_SIGN = 64
_LONG_RUN = 32
_STRIDE, _STRIDE_IN_A_RUN = 2048, 16
"""A stretch goes on for this many bytes, and for this many times the bytes that it shares with the one before."""
_BASE64 = (string.ascii_uppercase + string.ascii_lowercase + string.digits + "+/").encode()
_TO_URL_SAFE = bytes.maketrans(b"+/", b"-_")


class _Spelling(NamedTuple):
    text: bytes
    any_case: bool = False
    before: bytes = b""
    after: bytes = b""
    """In base64, the letter on each side may hold some bits of the secret. These are the letters that it can be."""


class Found(NamedTuple):
    spans: list[Span]
    """Where the secrets are. These may overlap, and are in no order."""
    extra_work: int
    """What undoing escapes cost, as the number of plain bytes that would take as long."""


_NOTHING = Found([], 0)


class _EndFinder:
    """Finds where spellings may end, in a time that does not show how nearly a text matches one.

    Hyperscan slows down wherever a few bytes resemble a pattern. So it searches the text's AES blocks, under a key of
    our own, for those of a spelling's last 16 bytes at each alignment. A block with one wrong byte then looks like any
    other. A spelling too short to fill a block wherever it lies is searched for as it is.
    """

    def __init__(self, spellings: Sequence[_Spelling]) -> None:
        self._encrypt = Cipher(AES(os.urandom(16)), ECB()).encryptor().update
        long = [each for each in spellings if len(each.text) >= _BLOCK + _BLOCK // 2 - 1]
        self._step = _BLOCK if all(len(each.text) >= 2 * _BLOCK - 1 for each in long) else _BLOCK // 2
        self._short = [each for each in spellings if each not in long]
        self._windows = [
            (spelling, back, text[len(text) - _BLOCK - back : len(text) - back])
            for spelling in long
            for text in {spelling.text, spelling.text.upper() if spelling.any_case else spelling.text}
            for back in range(self._step)
        ]
        self._plain = _literals([(each.text, each.any_case) for each in self._short])
        self._blocks = _literals([(self._blind(memoryview(window)), False) for _, _, window in self._windows])

    def in_text(self, text: bytes) -> set[tuple[_Spelling, int]]:
        ends = {(self._short[number], end) for number, end in _matches(self._plain, text)} if self._plain else set()
        if not self._blocks:
            return ends
        for offset in range(0, _BLOCK, self._step):
            for number, end in _matches(self._blocks, self._blind(memoryview(text)[offset:])):
                spelling, back, _ = self._windows[number]
                ends.add((spelling, offset + end + back))
        return ends

    def _blind(self, text: memoryview) -> bytes:
        return self._encrypt(text[: len(text) - len(text) % _BLOCK])


class SecretSearch:
    """Some secrets, compiled. Only one thread may search with them."""

    def __init__(
        self,
        secrets: Collection[str],
        *,
        verbatim: Collection[str] = (),
        any_case: bool = False,
        joins_lines: bool = False,
    ) -> None:
        """`verbatim` has further spellings, which are not encoded again. `joins_lines` finds wrapped base64 and hex."""
        self.reach = max(_SHORTEST_REACH, 1 << (LONGEST_ESCAPE * max(map(len, secrets)) - 1).bit_length())
        """No spelling is longer than this. It is rounded, since a sandbox can measure it."""
        self._spaces_vary = not _is_plain(secrets)
        self._unescaper = unescaper(is_plain=not self._spaces_vary, joins_lines=joins_lines)
        breaks = b' "<>' if _is_plain([*secrets, *verbatim]) else b""
        self._alphabet = PRINTABLE.translate(None, breaks) + b"\r\n" * joins_lines
        spellings = {each for secret in secrets for each in self._spellings_of(secret.encode())}
        spellings |= {_Spelling(self._with_plus(each.encode())) for each in verbatim}
        self._spellings = sorted(_in_any_case(each) if any_case else each for each in spellings)
        self._run = _long_run(self._alphabet) if all(len(each.text) >= _LONG_RUN for each in spellings) else None
        self._any_case = any_case
        self._ends = _EndFinder(self._spellings)

    def find(self, text: bytes) -> Found:
        if self._run and not self._run.first_end(text):
            return _NOTHING
        spans, work = self._spans_in(text), 0
        for start, stop in self._escaped_stretches(text):
            rough = self._unescaper.rough_reading(stretch := text[start:stop])
            for reading in self._unescaper.readings(stretch) if rough is None or self._spans_in(rough) else ():
                work += _COST_OF_UNESCAPING * len(stretch)
                position = reading.position
                spans += [(start + position(left), start + position(end)) for left, end in self._spans_in(reading.text)]
        return Found(spans, work)

    def open_end(self, text: bytes) -> bytes:
        """Return the end of a text in which a secret may have begun, to be searched again with what follows."""
        end = text[-self.reach :]
        return end[len(end.rstrip(self._alphabet)) :]

    def _escaped_stretches(self, text: bytes) -> Iterator[Span]:
        """Yield the parts of a text that may hold an escaped secret. Any such secret is whole in one of them."""
        covered = 0
        while (sign := self._unescaper.next_sign(text, max(covered - _LONGEST_SIGN, 0))) is not None:
            before = len(self.open_end(text[max(sign - self.reach, 0) : sign]))
            covered = sign + _STRIDE + _STRIDE_IN_A_RUN * before
            after = text[covered : covered + self.reach]
            yield sign - before, covered + len(after) - len(after.lstrip(self._alphabet))
            if covered >= len(text):
                return

    def _spans_in(self, text: bytes) -> list[Span]:
        text = self._with_plus(text)
        ends = self._ends.in_text(text.lower() if self._any_case else text)
        return [span for spelling, end in ends if (span := _span_of(spelling, text, end))]

    def _with_plus(self, text: bytes) -> bytes:
        """A form writes a space as a plus sign, so the two count as one letter."""
        return text.replace(b" ", b"+") if self._spaces_vary else text

    def _spellings_of(self, secret: bytes) -> Iterator[_Spelling]:
        # If a secret seems to have escapes of its own, they are undone together with those of the text.
        for text in (secret, *(reading.text for reading in self._unescaper.readings(secret))):
            yield _Spelling(self._with_plus(text))
        yield _Spelling(secret.hex().encode(), any_case=True)
        for shift in range(3):
            spelling = _in_base64(secret, shift)
            yield spelling
            text, before, after = (each.translate(_TO_URL_SAFE) for each in (spelling.text, *spelling[2:]))
            yield _Spelling(text, False, before, after)


def _literals(patterns: Sequence[tuple[bytes, bool]]) -> hyperscan.Database | None:
    """Compile some texts, each with whether its case is ignored."""
    if not patterns:
        return None
    database = hyperscan.Database()
    flags = [hyperscan.HS_FLAG_CASELESS * any_case for _, any_case in patterns]
    spelt = [b"".join(b"\\x%02x" % byte for byte in text) for text, _ in patterns]  # A literal would end at a NUL.
    database.compile(spelt, ids=list(range(len(patterns))), flags=flags)
    return database


def _matches(database: hyperscan.Database, text: bytes) -> list[tuple[int, int]]:
    """Return the number of the pattern and the end of each match."""
    hits: list[tuple[int, int]] = []
    database.scan(text, lambda number, start, end, flags, context: hits.append((number, end)))
    return hits


@cache
def _long_run(alphabet: bytes) -> Patterns:
    """Most heads, prose and compressed data have no run that could hold a long secret, which is quick to see."""
    return Patterns(b"[%s]{%d}" % (b"".join(b"\\x%02x" % byte for byte in alphabet), _LONG_RUN))


def _is_plain(texts: Collection[str]) -> bool:
    return set(OFTEN_ESCAPED).isdisjoint("".join(texts).encode())


def _in_base64(secret: bytes, shift: int) -> _Spelling:
    """Return the secret as it is encoded after `shift` other bytes."""
    letters = b64encode(bytes(shift) + secret)
    (start, bits_before), (end, bits_after) = divmod(shift * 8, 6), divmod((shift + len(secret)) * 8, 6)
    before = after = b""
    if bits_before:
        before, start = _BASE64[_BASE64.index(letters[start]) :: 2 ** (6 - bits_before)], start + 1
    if bits_after:
        after = _BASE64[_BASE64.index(letters[end]) :][: 2 ** (6 - bits_after)]
    return _Spelling(letters[start:end], False, before, after)


def _in_any_case(spelling: _Spelling) -> _Spelling:
    return spelling._replace(text=spelling.text.lower(), any_case=True)


def _span_of(spelling: _Spelling, text: bytes, end: int) -> Span | None:
    """Return where a spelling is that may end here, if the whole of it is there."""
    start = end - len(spelling.text)
    left, right = start - bool(spelling.before), end + bool(spelling.after)
    if (
        left < 0
        or right > len(text)
        or text[left:start] not in spelling.before
        or text[end:right] not in spelling.after
    ):
        return None
    found = text[start:end].lower() if spelling.any_case else text[start:end]
    return (left, right) if hmac.compare_digest(found, spelling.text) else None
