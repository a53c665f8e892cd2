"""The webhook's words and its key file."""

import json
import re
from types import SimpleNamespace

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from egressgate.proxy.audit.export.options import Topic
from egressgate.proxy.audit.export.webhook import Announcer, new_key, read_keys
from egressgate.proxy.common.errors import SetupError

MARKUP = ["`", "<!channel>", "<https://a.example|b>", "@here", "#general", "*", "~", "\n", "&lt;", "[a](b)", "\u202e"]
TEXT = st.lists(st.sampled_from(MARKUP) | st.text(), min_size=1).map("".join).filter(bool)


def announcer(sent):
    webhook = SimpleNamespace(topics=set(Topic), send=lambda topic, body: sent.append(json.loads(body)))
    return Announcer([webhook], "one", lambda: None)


@settings(max_examples=100)
@given(TEXT)
@example("a" * 10_000)
def test_what_a_sandbox_chose_stays_inside_its_backticks(chosen):
    record = {"agent": chosen, "host": chosen, "port": 443, "method": chosen, "id": "1a2b", "client": "10.0.0.3"}
    announcer(sent := []).approval(record)
    announcer(sent).refusal(record | {"verdict": "deny", "reason": "secret_detected", "secret_kind": "npm_token"})
    outside = [re.sub(r"`[\w .:?\[\]-]+`", "X", message["text"], flags=re.ASCII) for message in sent]
    assert outside == ["X asks for X. To allow it: X", "X put a secret (X) in a request to X. It was refused."]
    for message in sent:
        (block,) = message["blocks"]
        assert block["text"] == {"type": "mrkdwn", "text": message["text"], "verbatim": True}
        assert len(message["text"]) <= 3000  # Slack refuses a longer block.


def test_a_halt_of_a_host_names_it_and_mentions_nobody():
    halt = {"action": "halted", "agent": "*", "host": "*.files.example", "actor": "kim@corp.example @here"}
    announcer(sent := []).halt(halt)
    assert sent[0]["text"] == "`kim@corp.example ?here` halted traffic to `*.files.example` from every agent."


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (None, "No such file"),
        (b"\n", "must be whsec_"),
        (b"whsec_aHVudGVyMg==", "24 to 64 bytes"),
        (b"hunter2 is my key", "in base64"),
        (new_key().decode().encode("utf-16"), "not UTF-8"),
    ],
    ids=["missing", "empty", "short", "words", "utf-16"],
)
def test_a_bad_key_file_is_named_with_its_fix(tmp_path, content, words):
    if content:
        (tmp_path / "key").write_bytes(content)
    with pytest.raises(SetupError, match=f"{words}.*openssl rand"):
        read_keys(tmp_path / "key")
