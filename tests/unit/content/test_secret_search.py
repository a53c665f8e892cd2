"""The proxy's own secrets are found whole, in any spelling, and nothing less than the whole is."""

import base64
import html
import json
import random
import string
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote, quote_plus

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from egressgate.proxy.content import secret_search
from egressgate.proxy.content.masking import Masker, masked
from egressgate.proxy.content.secret_search import SecretSearch

SECRETS = ["Tk-9fQ/x+Lm0_aZ.w7Hc=", "a pass/word+\"with%41 <all>\\sorts&amp;'\\", "2f41-abab/abab", "x/y="]
NAMES = {"+": "&plus;", "/": "&sol;", "=": "&equals;", "&": "&amp;", '"': "&quot;", "<": "&lt;", "_": "&lowbar;"}
FORMS = ["%{:02x}", "%{:02X}", "\\u{:04x}", "\\u{:04X}", "\\x{:02x}", "&#{};", "&#{:03};", "&#x{:x};", "&#X{:X};"]
ENCODERS = {
    "url": lambda text: quote(text, safe=""),
    "path": quote,
    "form": quote_plus,
    "json": lambda text: json.dumps(text)[1:-1],
    "php": lambda text: json.dumps(text)[1:-1].replace("/", "\\/"),
    "gson": lambda text: json.dumps(text)[1:-1].replace("=", "\\u003d").replace("&", "\\u0026"),
    "html": html.escape,
    "go": lambda text: html.escape(text).replace("+", "&#43;"),
    "owasp": lambda text: html.escape(text).replace("/", "&#x2F;"),
    "html5": lambda text: "".join(NAMES.get(each, each) for each in text),
}


def redacted(secret, text, size=2**20):
    masker, data = Masker(SecretSearch([secret])), text.encode()
    pieces = [piece for at in range(0, len(data), size) for piece in masker.feed(data[at : at + size])]
    return b"".join([*pieces, masker.finish()]).decode()


def mask(text):
    return "REDACTED".ljust(len(text), "*")[: len(text)]


@pytest.mark.parametrize("secret", SECRETS)
def test_what_any_encoder_or_any_two_make_of_it_is_masked(secret):
    echoes = {encode(secret) for encode in ENCODERS.values()}
    echoes |= {encode(echo) for echo in echoes for encode in ENCODERS.values()} if "%" not in secret else set()
    assert [echo for echo in echoes if redacted(secret, f'<a b="{echo}">') != f'<a b="{mask(echo)}">'] == []


@settings(max_examples=200)
@given(st.sampled_from(SECRETS), st.randoms(use_true_random=False), st.integers(0, 5000), st.integers(1, 3000))
def test_escapes_may_be_mixed_and_the_stream_cut_anywhere(secret, chance, before, size):
    def spell(letter):
        escape = chance.choice(FORMS).format(ord(letter))
        return chance.choice([escape, NAMES.get(letter, escape), escape if letter in "%&\\" else letter])

    echo, start = "".join(map(spell, secret)), ("a%2Fb\\/c" * 700)[: before - before % 8]
    assert redacted(secret, f"{start}!{echo}! end", max(size, before // 50)) == f"{start}!{mask(echo)}! end"


@pytest.mark.parametrize("stray", ["%", "%4", "\\u00", "\\x", "&#4", "\\"])
def test_what_a_sandbox_puts_before_an_echo_does_not_hide_it(stray):
    secret = SECRETS[2]
    assert [name for name, encode in ENCODERS.items() if "abab" in redacted(secret, encode(stray + secret))] == []


def test_a_guess_that_overlaps_an_echo_leaves_nothing_of_it():
    assert redacted("abc-1234-abc", "abc-1234-abc-1234-abc!") == mask("x" * 21) + "!"


@pytest.mark.parametrize("length", [20, 21, 22, 5000, 16384])
def test_base64_and_hex_are_found_in_each_alignment_and_only_whole(length):
    secret = base64.b64encode(random.Random(length).randbytes(length))[:length]
    search = SecretSearch([secret.decode()])
    misses = [bytes([secret[0] ^ bit]) + secret[1:] for bit in (1, 64)]
    misses += [secret[:-1] + bytes([secret[-1] ^ bit]) for bit in (1, 32)]
    for encode in (bytes, base64.b64encode, base64.urlsafe_b64encode, base64.b16encode):
        for before in (b"", b"u", b"u:", b"us:"):
            text = encode(before + secret + b"~~~")
            shown = masked(text, search.find(text).spans)
            assert len(shown.translate(None, b"*=")) <= len(encode(before + b"~~~")) + len("REDACTED")
            assert [miss for miss in misses if search.find(encode(before + miss + b"~~~")).spans] == []


def test_secrets_can_be_compiled_in_one_thread_while_another_searches():
    search, text = SecretSearch([SECRETS[0]]), quote(SECRETS[0], safe="").encode() * 2000
    with ThreadPoolExecutor(1) as pool:
        compiling = pool.map(SecretSearch, [[SECRETS[0]]] * 200)
        assert all(search.find(text).spans for _ in range(10))
        assert len(list(compiling)) == 200


@pytest.mark.parametrize("length", [31, 32, 33])
def test_a_secret_is_found_in_binary_data(length):
    secret, noise = "k/" * 20, random.Random(1).randbytes(2**15)
    search = SecretSearch([secret[:length]])
    for echo in (secret[:length], quote(secret[:length], safe="")):
        assert search.find(noise + b"\0%s\0" % echo.encode()).spans == [(len(noise) + 1, len(noise) + 1 + len(echo))]


@pytest.mark.parametrize("length", [22, 23, 30, 31, 40])
def test_a_secret_is_found_at_every_alignment_to_the_encrypted_blocks(length):
    secret = "".join(random.Random(length).choices(string.ascii_letters, k=length))
    search = SecretSearch([secret])
    for before in range(33):
        for after in (0, 1, 15):
            assert set(search.find(f"{'.' * before}{secret}{'.' * after}".encode()).spans) == {
                (before, before + length)
            }


def test_the_matcher_whose_speed_varies_is_shown_no_part_of_a_guess(monkeypatch):
    secret, shown = "".join(random.Random(1).choices(string.ascii_letters, k=40)), []
    search, matches = SecretSearch([secret]), secret_search._matches
    monkeypatch.setattr(
        secret_search, "_matches", lambda *given: shown.extend(given[1:] * bool(given[0])) or matches(*given)
    )
    guess = f".{secret[-15:]}".encode()
    assert search.find(guess * 100).spans == []
    assert shown
    assert not any(guess[-6:] in text for text in shown)
