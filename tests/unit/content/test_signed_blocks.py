"""Which parts of a request count as the provider's own words."""

import json

from egressgate.proxy.content.secret_redaction import without_signed
from tests.lab.keys import fake_key

KEY = fake_key("github_token")


def signed_turns(text):
    thinking = {"type": "thinking", "thinking": f"It is {text}.", "signature": "c2ln"}
    return [
        {"messages": [{"role": "assistant", "content": [thinking]}]},
        {"messages": [{"role": "assistant", "content": [{"type": "redacted_thinking", "data": text}]}]},
        {"messages": [{"role": "assistant", "content": [{"reasoningText": {"text": text, "signature": "c2ln"}}]}]},
        {"input": [{"type": "reasoning", "encrypted_content": text}]},
        {"contents": [{"role": "model", "parts": [{"thoughtSignature": text}]}]},
    ]


def unsigned_turns(text):
    thinking, file = {"thinking": text, "signature": "c2ln"}, {"type": "base64", "data": text}
    return [
        [{"role": "assistant", "content": [thinking]}],
        {"messages": [{"role": "user", "content": [thinking]}]},
        {"messages": [{"role": "user", "content": [{"role": "assistant", "content": [thinking]}]}]},
        {"messages": [{"role": "assistant", "content": [file]}]},
    ]


def test_only_the_signed_blocks_of_the_models_own_turns_are_the_providers():
    for request in signed_turns(KEY):
        rest = json.loads(without_signed(json.dumps(request | {"system": "Be brief."}).encode()))
        assert (KEY in str(rest), rest["system"]) == (False, "Be brief.")
    assert {without_signed(json.dumps(request).encode()) for request in unsigned_turns(KEY)} == {None}
