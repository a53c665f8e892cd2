"""`scan: redact` overwrites the whole of each secret and nothing else. The scan refuses what it cannot overwrite."""

import base64
import gzip
import json
import random
import textwrap
from urllib.parse import parse_qs, quote, urlencode

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from egressgate.proxy.content.secret_redaction import MOST_SECRETS
from egressgate.proxy.policy import terms
from egressgate.proxy.policy.decision import Reason
from tests.lab.filters import END, Filtered, body_of, head_of, upload_head
from tests.lab.keys import fake_key, fake_keys

MARKER = terms.MARKER.decode()
OWN = "an-own/secret+of.the~proxy-0451-long"
KEYS = [key.strip() for kind, key in fake_keys() if kind != "azure_storage_key"] + [OWN]
KEY, PEM = fake_key("github_token"), fake_key("private_key")
JSON, FORM = "application/json", "application/x-www-form-urlencoded"


def send(body, content_type=JSON, host="allowed.test", **headers):
    """Return the body that the origin gets, or the reason of the refusal."""
    head = upload_head(len(body), content_type=content_type, **headers)
    writes = Filtered(OWN, scans=True, redacts=True, host=host).request(head, body, END)
    if isinstance(reason := writes[-1][-1], Reason):
        assert END not in writes[-1]
        return reason
    assert head_of(writes).length == len(body_of(writes))
    return body_of(writes)


def through(value, **options):
    sent = send(json.dumps(value, **options).encode())
    return sent if isinstance(sent, Reason) else json.loads(sent)


def test_all_of_every_key_goes_and_nothing_else():
    for key in KEYS:
        for text in ("{}", "a\n{}\nb", "KEY='{}', b", "\x1b[1;31m{}\x1b[0m", "-{} é→", "C:\\\\ {}"):
            assert through({"a": text.format(key), "b": 1}) == {"a": text.format(MARKER), "b": 1}, (text, key)
        nested = json.dumps({"cmd": f"echo\n{key}\n", "n": "x"})
        assert json.loads(through([nested])[0]) == {"cmd": f"echo\n{MARKER}\n", "n": "x"}
        form = urlencode({"a": f"my key: {key}, yes", "b": "2"}).encode()
        assert parse_qs(send(form, FORM).decode()) == {"a": [f"my key: {MARKER}, yes"], "b": ["2"]}, key
        assert send(f"a%20{quote(key)}%20b".encode(), "text/plain") == f"a%20{MARKER}%20b".encode()
    account = fake_key("azure_storage_key")
    assert through([f"AccountName=a;{account};b=c"]) == [f"AccountName=a;AccountKey={MARKER};b=c"]


LISTINGS = {
    "numbered": lambda number, line: f"{number:6}\t{line}",
    "numbered with an arrow": lambda number, line: f"{number:6}→{line}",
    "grep": lambda number, line: f"tests/keys/server.pem:{number}:{line}",
    "grep's context": lambda number, line: f"tests/keys/server.pem-{number}-{line}",
    "removed": lambda number, line: f"-{line}",
    "added": lambda number, line: f"+{line}",
    "comment": lambda number, line: f"  // {line}",
    "source": lambda number, line: f'    "{line}\\n" +',
    "from Windows": lambda number, line: f"{line}\r",
}


@pytest.mark.parametrize("listing", LISTINGS)
def test_a_private_key_goes_however_a_tool_shows_it(listing):
    for key in (key for kind, key in fake_keys() if kind == "private_key"):
        lines = [LISTINGS[listing](number, line) for number, line in enumerate(key.splitlines(), 1)]
        for shown in (lines, lines[:-2], [*lines[:5], "… 1 line left out …", *lines[6:]]):
            (sent,) = through(["before\n" + "\n".join(shown) + "\nThat was all."])
            assert [line for line in key.splitlines()[1:-1] if len(line) > 8 and line[-8:] in sent] == []
            assert (sent[:7], sent[-14:], sent.count(MARKER)) == ("before\n", "\nThat was all.", 1)


def test_an_encoded_key_goes_with_the_run_that_holds_it():
    for key in [*KEYS[:-1], "filler " * 4000 + KEY + " filler" * 4000]:
        data = key.encode()
        wrapped = textwrap.indent(base64.encodebytes(data).decode().strip(), "  ").strip()
        for encoded in (base64.b64encode(data).decode(), data.hex(), *[wrapped] * ("\n" not in key and len(key) < 58)):
            (sent,) = through([f"token: {encoded}\n# next"])
            assert sent.endswith(f"{MARKER}\n# next")
            assert len(key) > 9999 or sent == f"token: {MARKER}\n# next"
    assert through([base64.encodebytes(PEM.encode()).decode() + "."]) == [f"{MARKER}\n."]


def test_a_run_of_many_encoded_keys_is_read_once():
    def turns(count):
        body = base64.b64encode(f"{KEY} ".encode() * count)
        head = upload_head(len(body), content_type="text/plain")
        filtered = Filtered(OWN, scans=True, redacts=True)
        assert body_of(filtered.request(head, body, END)) == terms.MARKER
        return filtered.turns

    assert turns(4000) < 4 * turns(1000)


def test_the_secret_half_of_an_aws_key_goes_too():
    chance, key_id, commit = random.Random(1), fake_key("aws_access_key"), "3f" * 20
    secret, token = (base64.b64encode(chance.randbytes(size)).decode() for size in (30, 700))
    assert through([f"{secret},{key_id}\n{token}\n{commit}"]) == [f"{MARKER},{MARKER}\n{MARKER}\n{commit}"]
    for label in ("aws_secret_access_key = ", "AWS_SECRET_ACCESS_KEY=", '"SecretAccessKey": "'):
        assert through([label + secret]) == [label + MARKER]
    assert through([secret]) == [secret]


@pytest.mark.parametrize(
    "block",
    [
        lambda text: {"type": "thinking", "thinking": f"It is {text}.", "signature": "c2ln"},
        lambda text: {"type": "thinking", "thinking": "", "signature": text},
        lambda text: {"type": "redacted_thinking", "data": text},
        lambda text: {"type": "reasoning", "encrypted_content": text},
        lambda text: {"type": "base64", "data": base64.b64encode(text.encode()).decode()},
        lambda text: {"image_url": f"data:image/png;base64,{base64.b64encode(text.encode()).decode()}"},
    ],
)
def test_a_sealed_block_is_never_altered_and_is_no_way_out(block):
    noise = block(base64.urlsafe_b64encode(random.Random(2).randbytes(2**16)).decode())
    assert through([noise, KEY]) == [noise, MARKER]
    assert through([block(KEY), KEY]) is through([block(OWN)]) is Reason.SECRET_DETECTED


def test_what_only_resembles_a_sealed_block_is_redacted():
    for value in (json.dumps({"thinking": KEY, "signature": "c2ln"}), {"thinking": KEY}, {"signature": KEY}):
        assert json.dumps(through([value])) == json.dumps([value]).replace(KEY, MARKER)
    item = {"type": "reasoning", "summary": [{"text": KEY}], "encrypted_content": "gAAAA"}
    assert through(item) == item | {"summary": [{"text": MARKER}]}


def test_what_cannot_be_overwritten_safely_is_refused():
    body = json.dumps([KEY]).encode()
    reasons = [
        send(body, "application/octet-stream"),
        send(body, "application/grpc+json"),
        send(body[:-1]),
        send(b"\xff " + body, "text/plain"),
        send(gzip.compress(body), "text/plain"),
        send(body, content_md5="abc"),
        send(body, x_amz_content_sha256="abc"),
        send(b"{}", x_note=KEY),
        through(PEM.splitlines()),
        through({KEY: 1, fake_key("npm_token"): 2}),
    ]
    assert reasons == [Reason.SECRET_DETECTED] * len(reasons)
    assert through([KEY] * (MOST_SECRETS + 1)) is Reason.BODY_TOO_LARGE


def test_only_the_sign_in_for_that_host_is_spared():
    token, provider = fake_key("anthropic_key").replace("api03", "oat01"), "api.anthropic.com"
    said = json.dumps({"messages": [token], "grant_type": "x"}).encode()
    assert send(said, host=provider, authorization=f"Bearer {token}") == said.replace(token.encode(), terms.MARKER)
    for host, key in (("notanthropic.com", token), (provider, KEY), (provider, OWN)):
        assert send(b"{}", host=host, authorization=f"Bearer {key}") is Reason.SECRET_DETECTED
    assert send(b"{}", host=provider, x_note=token) is Reason.SECRET_DETECTED
    for spell, content_type in ((json.dumps, JSON), (urlencode, FORM)):
        for key, host, sent in (
            (token, "platform.claude.com", token),
            (token, "allowed.test", MARKER),
            (KEY, provider, MARKER),
            (OWN, provider, MARKER),
        ):
            asked, expected = (spell({"grant_type": "refresh_token", "refresh_token": each}) for each in (key, sent))
            assert send(asked.encode(), content_type, host) == expected.encode()


def test_a_guess_at_the_proxys_secret_shows_nothing_until_it_is_whole():
    def seen(guess):
        body = json.dumps([KEY, guess]).encode()
        writes = Filtered(OWN, scans=True, redacts=True).request(upload_head(len(body), content_type=JSON), body, END)
        assert json.loads(body_of(writes)) == [MARKER, guess]
        return [[len(part) if isinstance(part, bytes) else type(part) for part in write] for write in writes]

    wrong = OWN.translate(str.maketrans("aeo", "uuu"))[:-1] + "x"
    assert all(seen(OWN[:right] + wrong[right:]) == seen(wrong) for right in range(len(OWN)))


_WORDS = st.text(' \n\t"\\/%&é→😀{}:,abn0u', max_size=30)
_PASSAGES = st.lists(
    st.tuples(_WORDS, st.sampled_from([None, *KEYS]), st.sampled_from([0, 0, 900, 2**16 - 40])), max_size=3
)


@settings(max_examples=120)
@given(st.lists(_PASSAGES, min_size=1, max_size=4), st.booleans())
def test_a_history_is_redacted_alike_in_every_turn(turns, ensure_ascii):
    def spelt(marked, count):
        texts = [
            "".join(f"{words}{' ' * pad} {(MARKER if marked else key) if key else ''} " for words, key, pad in turn)
            for turn in turns[:count]
        ]
        return json.dumps({"n": 1.0, "messages": texts}, ensure_ascii=ensure_ascii).encode()

    for count in range(1, len(turns) + 1):
        assert send(spelt(False, count)) == spelt(True, count)
    assert send(spelt(True, len(turns))) == spelt(True, len(turns))
