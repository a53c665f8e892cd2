"""Every kind of key is found in every spelling, wherever it stands and however the stream is cut."""

import base64
import gzip
import json
import random
import string
import textwrap
from urllib.parse import quote, quote_plus

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from egressgate.proxy.content.secret_scan import StreamScan, compile_secrets, well_known
from egressgate.proxy.policy.terms import SecretKind
from tests.lab.keys import fake_key, fake_keys

OWN = 'a pass/word+"with%41 all\\sorts'
KEYS = [*fake_keys(), *fake_keys(1), ("proxy_secret", OWN)]
SHAPES = (compile_secrets([OWN, "short"]), well_known())
SPELLINGS = {
    "plain": str.encode,
    "json": lambda text: json.dumps({"a": text}).replace("/", "\\/").encode(),
    "url": lambda text: quote(text).encode(),
    "form": lambda text: quote_plus(text).encode(),
    "every byte escaped": lambda text: "".join(f"%{ord(each):02x}" for each in text).encode(),
    "every other byte escaped": lambda text: "".join(
        f"%{ord(each):02X}" if at % 2 or not each.isalnum() else each for at, each in enumerate(text)
    ).encode(),
    "hex": lambda text: text.encode().hex().upper().encode(),
    "wrapped hex": lambda text: "\n".join(textwrap.wrap(text.encode().hex(), 60)).encode(),
    "base64": lambda text: b'"data"' + base64.b64encode(text.encode()) + b'"',
    "base64 for URLs": lambda text: base64.urlsafe_b64encode(text.encode()).rstrip(b"="),
    "wrapped base64": lambda text: base64.encodebytes(text.encode()),
    "wrapped base64 in JSON": lambda text: json.dumps(base64.encodebytes(text.encode()).decode()).encode(),
    "gzip": lambda text: b"\x1f\x8b\x08\xff junk " + gzip.compress(b"first") + gzip.compress(text.encode()),
}


def scan(data, size=2**20):
    found = []
    search = StreamScan(SHAPES, (), found.append)
    for at in range(0, len(data), size):
        list(search.feed(data[at : at + size]))
    search.finish()
    return set(found)


def test_there_is_a_fake_key_of_every_kind():
    assert {kind for kind, _ in KEYS} == set(SecretKind)


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_key_in_every_spelling_and_alignment(spelling):
    spell = SPELLINGS[spelling]
    missed = {
        (kind, at) for kind, key in KEYS for at in (0, 1, 2, 27, 53, 55) if scan(spell("\n" * at + key)) != {kind}
    }
    assert missed == set()


@settings(max_examples=150)
@given(st.sampled_from(KEYS), st.sampled_from(list(SPELLINGS)), st.integers(0, 2000), st.integers(3, 1500))
def test_it_makes_no_difference_where_the_stream_is_cut(pair, spelling, before, size):
    kind, key = pair
    assert scan(SPELLINGS[spelling]("word " * (before // 5) + " " * (before % 5) + key + " after"), size) == {kind}


def test_a_key_that_straddles_two_blocks_is_found():
    assert all(scan(b" " * (2**16 - at) + fake_key("github_token").encode()) for at in range(45))


def test_what_only_looks_like_a_key_passes():
    header = "-----BEGIN PRIVATE" + " KEY-----"
    texts = [
        f'if text.startswith("{header}"): parse(text)',
        "AKIA" + "IOSFODNN7" + "EXAMPLE",
        "ghp_" + "x" * 36,
        "MKLVASIAGLLAAGCAHQPSNEYWMKLV",
        "a task-proj-of short words, and hf_hub_download_with_a_rather_long_name_after_it",
    ]
    assert [text for text in texts for spell in SPELLINGS.values() if scan(spell(text))] == []
    noise = random.Random(1).randbytes(2**21)
    assert scan(noise + base64.b64encode(noise)) == set()


def test_a_prefix_inside_a_word_a_link_or_encoded_data_begins_no_key():
    chance, key_id = random.Random(2), fake_key("aws_access_key")
    letters = "".join(chance.choices(string.ascii_letters, k=40))
    texts = [
        f"git push origin task-admin-{letters}",
        f"git push origin fix/sk-admin-{letters.lower()}",
        f"https://bucket.example/a?X-Amz-Algorithm=AWS4-HMAC-SHA256&X-Amz-Credential={key_id}%2F20260101%2Fs3",
        f"https://bucket.example/a?AWSAccessKeyId={key_id}&Expires=1",
        *(f"{letters}{joint}{fake_key('npm_token')}" for joint in ("", "-", "_")),
    ]
    assert [text for text in texts for spell in SPELLINGS.values() if scan(spell(text))] == []
    links = "".join(f"{texts[2]}{' ' * gap}" for gap in range(300)).encode()
    assert scan(links) == scan(links, 997) == set()  # Some are cut in the middle of the parameter's name.
    assert [seed for seed in range(40) if scan(base64.urlsafe_b64encode(chance.randbytes(750_000)))] == []


@pytest.mark.parametrize(
    "before", ["a\\n", "a\\\\n", "a%20", "a%2520", "a\\u003d", "a\\u001b[1m", "${A:-", "acme-", "\x12l"]
)
def test_a_key_is_found_after_an_escape_a_sign_or_a_length(before):
    keys = [pair for pair in fake_keys() if not (pair[0] == "huggingface_token" and before == "\x12l")]
    assert [kind for kind, key in keys if scan(f"{before}{key}".encode()) != {kind}] == []
