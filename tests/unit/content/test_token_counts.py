"""What a model's request reserves, and what its response is charged."""

import json

import pytest

from egressgate.proxy.content.errors import Unreadable
from egressgate.proxy.content.model import MAX_TOKENS, ModelRequest
from egressgate.proxy.content.model_response import Usage
from egressgate.proxy.policy.content_rules import ModelApi
from egressgate.proxy.policy.model_endpoints import EndpointAction, ModelEndpoint

TEXT = "word" * 100_000
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": TEXT}}
IMAGE_URL = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{TEXT}"}}


def request(api=ModelApi.OPENAI, raw="", **more):
    body = json.dumps({"model": "m", **more})
    return ModelRequest(api, ModelEndpoint(EndpointAction.CHAT), (body[:-1] + raw + "}").encode())


def saying(*blocks):
    return {"messages": [{"role": "user", "content": list(blocks)}]}


@pytest.mark.parametrize("api", ModelApi)
@pytest.mark.parametrize(
    "more",
    [
        saying({"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": TEXT}}),
        saying({"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": TEXT}}),
        saying({"type": "file", "file": {"file_data": f"data:text/plain;base64,{TEXT}"}}),
        saying({"type": "input_file", "file_data": TEXT}),
        saying({"type": "input_audio", "input_audio": {"data": TEXT}}),
        saying({"type": "input_image", "image_url": f"data:text/plain,{TEXT}"}),
        saying({"type": "text", "text": "a", "file_id": f"data:,{TEXT}"}),
        saying({"type": "tool_use", "input": {"content": [IMAGE, IMAGE_URL]}}),
        {"tools": [{"type": "custom", "content": [IMAGE, IMAGE_URL]}]},
    ],
)
def test_every_byte_that_is_sent_counts(api, more):
    asked = request(api, max_tokens=1, **more)
    assert asked.most_tokens == len(asked.body) // 4 + 1


@pytest.mark.parametrize(
    ("api", "more"),
    [
        (ModelApi.ANTHROPIC, saying(IMAGE)),
        (ModelApi.ANTHROPIC, saying({"type": "tool_result", "content": [IMAGE]})),
        (ModelApi.OPENAI, saying(IMAGE_URL)),
        (ModelApi.OPENAI, {"input": [{"output": {"type": "computer_screenshot", "image_url": f"data:image/{TEXT}"}}]}),
    ],
)
def test_an_image_counts_as_the_largest_that_a_provider_keeps(api, more):
    assert 5000 < request(api, max_tokens=1, **more).most_tokens < 5100


def test_a_body_that_is_written_again_counts_as_it_is_sent():
    asked = request(raw=f', "stop": [{",".join(["1e15"] * 1000)}]', stream=True, max_tokens=1)
    before = asked.most_tokens
    assert asked.ask_for_usage()
    assert asked.most_tokens == len(asked.body) // 4 + 1 > 3 * before


@pytest.mark.parametrize(
    ("raw", "output"),
    [
        (f'"max_tokens": {10**3000}, "n": {10**3000}', MAX_TOKENS),
        ('"max_output_tokens": 1e999', MAX_TOKENS),
        ('"max_completion_tokens": 9e4, "n": 2.0', 180_000),
        ('"max_tokens": 9999.5', 10_000),
        ('"max_tokens": -1e999, "n": -5', 4096),
        ('"max_tokens": null, "n": 0', 4096),
        ('"max_tokens": 1000, "n": 2, "best_of": 5, "prompt": ["a", "b", [1]]', 15_000),
        ('"max_tokens": 1000, "prompt": [1, 2, 3]', 1000),
    ],
)
def test_the_output_that_a_request_allows_is_bounded(raw, output):
    asked = request(raw=f", {raw}")
    assert asked.most_tokens == min(len(asked.body) // 4 + output, MAX_TOKENS)


@pytest.mark.parametrize("raw", ['"max_tokens": "90000"', '"n": true', '"n": [9]', '"max_tokens": NaN', '"Best_Of": 9'])
def test_a_count_that_is_not_a_number_is_refused(raw):
    with pytest.raises(Unreadable):
        assert request(raw=f", {raw}").most_tokens


@pytest.mark.parametrize(
    ("count", "tokens"),
    [
        ("900", 930),
        ("899.5", 930),
        ("0", 35),
        (str(10**30), MAX_TOKENS),
        *((count, None) for count in ("-900", '"900"', "NaN", "1e999", "9" * 3000, "9" * 5000)),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_reported_count_is_bounded_and_one_that_cannot_be_read_is_no_report(count, tokens):
    usage = Usage()
    usage.read(b'{"message": {"usage": {"input_tokens": 30, "output_tokens": 5}}}')
    usage.read(b'{"usage": {"output_tokens": %s}}' % count.encode())
    assert usage.tokens == tokens
