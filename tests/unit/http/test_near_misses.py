"""A stream with a near miss of a secret comes out in the same pieces as with any other guess, at the same moments."""

import base64
import gzip
import random
import string
import zlib
from itertools import pairwise
from urllib.parse import quote

import pytest

from tests.lab.filters import (
    END,
    LONG_PAUSE,
    PAUSE,
    TICK,
    Filtered,
    asking,
    body_of,
    cut,
    frame,
    response_head,
    rpc_message,
    upload_head,
)

SECRET = "".join(random.Random(0).choices(string.ascii_letters, k=23)) + "/"
GRPC = {"content_type": "application/grpc"}
SPELLINGS = {
    "plain": str.encode,
    "escaped": lambda text: "".join(f"%{ord(each):02x}" for each in text).encode(),
    "url": lambda text: quote(text[:-1] + "/", safe="").encode(),
    "base64": lambda text: base64.b64encode(b"u" + text.encode()),
    "hex": lambda text: text.encode().hex().encode(),
}


def near_misses(secret=SECRET):
    """Guesses that begin or end as the secret does, for each length. None is right in the letter before the last."""
    wrong = "0" * len(secret)
    starts = [secret[:count] + wrong[count:] for count in range(len(secret) - 1)]
    return starts + [wrong[:count] + secret[count:] for count in range(1, len(secret))]


def sizes(writes):
    return [[len(part) if isinstance(part, bytes) else type(part) for part in write] for write in writes]


def in_pieces(data, guess_at, seed):
    """Cut at random, and often within the guess. Some cuts have a pause."""
    chance = random.Random(seed)
    cuts = {chance.randrange(1, len(data)) for _ in range(4)} | {guess_at + chance.randrange(1, 24) for _ in range(4)}
    pieces = [data[start:end] for start, end in pairwise([0, *sorted(cuts), len(data)])]
    return [part for piece in pieces for part in (piece, *chance.choice([[], [], [TICK], PAUSE, LONG_PAUSE]))]


def stream(kind, guess, seed):
    """Return a body, and about where the guess is in it."""
    before = b"some words, " * random.Random(seed).choice([1, 100, 1400])
    if kind == "events":
        return b"data: 1\n\ndata: %s%s\n\ndata: 2\n\n" % (before, guess), len(before) + 15
    if kind == "grpc":
        return rpc_message(before + guess) + rpc_message(guess) + rpc_message(b"end"), len(before) + 5
    if kind == "websocket":
        fragments = frame(before + guess[:9], final=False) + frame(b"ping", 9) + frame(guess[9:], 0)
        return fragments + frame(guess) + frame(b"end"), len(before) + 2
    return before + guess + b" and more words" * 3, len(before)


@pytest.mark.parametrize("kind", ["sized", "chunked", "events", "grpc", "websocket"])
def test_redaction(kind):
    def run(guess, seed):
        body, at = stream(kind, guess, seed)
        filtered, _ = asking(SECRET, "POST", **GRPC) if kind == "grpc" else asking(SECRET, upgrade="websocket")
        head = {
            "sized": response_head(length=len(body)),
            "grpc": response_head(**GRPC),
            "websocket": response_head(101, upgrade="websocket"),
        }.get(kind, response_head())
        writes = filtered.response(head, *in_pieces(body, at, seed), END)
        assert body_of(writes) == body
        return sizes(writes)

    for seed, spell in enumerate([*SPELLINGS.values()] * 2):
        first, *others = [run(spell(guess), seed) for guess in near_misses()]
        assert all(other == first for other in others), seed


@pytest.mark.parametrize("kind", ["sized", "chunked", "grpc", "gzip"])
def test_the_scan(kind):
    def run(guess, seed):
        body, at = stream(kind, guess, seed)
        body = gzip.compress(body, 0) if kind == "gzip" else body
        headers = {"grpc": GRPC, "gzip": {"content_encoding": "gzip"}}.get(kind, {})
        head = upload_head(len(body) if kind == "sized" else None, x_guess=guess.decode(), **headers)
        writes = Filtered(SECRET, scans=True).request(head, *in_pieces(body, at, seed), END)
        assert body_of(writes) == body
        return sizes(writes)

    for seed, spell in enumerate(SPELLINGS.values()):
        first, *others = [run(spell(guess), seed) for guess in near_misses()]
        assert all(other == first for other in others), seed


def test_the_scan_refuses_a_long_secret_only_when_all_of_it_is_there():
    secret = "".join(random.Random(1).choices(string.ascii_letters, k=5000))
    outcomes = [
        Filtered(secret, scans=True).request(upload_head(), guess.encode(), END)[-1][-1]
        for guess in (secret[:256], secret[:-1], secret[1:], secret)
    ]
    assert outcomes == [END, END, END, "secret_detected"]


@pytest.mark.parametrize("media", ["text/html", "text/event-stream"])
@pytest.mark.parametrize("is_sized", [False, True], ids=["chunked", "sized"])
def test_how_well_a_guess_compresses_beside_the_secret_does_not_show(media, is_sized):
    noise = base64.b64encode(random.Random(2).randbytes(150_000)).replace(b"AA", b"\n\n")

    def run(guess):
        packed = zlib.compress(b"%s %s %s" % (SECRET.encode(), guess.encode(), noise))
        head = response_head(length=len(packed) if is_sized else None, content_encoding="deflate", content_type=media)
        writes = sizes(asking(SECRET)[0].response(head, *cut(packed, 2**14), END))
        parts = [part for write in writes for part in write]
        assert all(str in pair for pair in pairwise(parts[:-1])), "each piece is written by itself"
        return len(packed), tuple(part for part in parts if part is not str)

    packed_lengths, pieces = map(set, zip(*map(run, near_misses()[::4]), strict=True))
    assert (len(packed_lengths) > 1, len(pieces)) == (True, 1)
