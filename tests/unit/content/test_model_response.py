"""Seeded properties of the reader of a model's responses, and of the table of endpoints."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from egressgate.proxy.content.model_response import ModelResponse
from egressgate.proxy.policy import model_endpoints
from egressgate.proxy.policy.content_rules import ModelApi, ModelRule
from egressgate.proxy.policy.examples import example_of
from egressgate.proxy.policy.model_endpoints import ENDINGS, endpoint_of
from egressgate.proxy.policy.operations import Operation, OperationKind
from egressgate.proxy.policy.request_rules import HttpRequest
from tests.lab.apis import aws_event
from tests.lab.filters import cut

DECOY = '", "id": "decoy", "usage": {"output_tokens": 999}}\n\n'
TEXTS = st.builds(
    lambda pieces, times: "".join(pieces) * times,
    st.lists(st.sampled_from(['"', "\\", "é", "\U0001f600", "a", ",1", DECOY]), max_size=6),
    st.sampled_from([1, 40, 512, 1025]),
)


def read(data, size, media_type="", is_stored=True):
    response, ids, most = ModelResponse(media_type, gives_ids=True, is_stored=is_stored), set(), 0
    for piece in cut(data, size):
        ids |= response.feed(piece)
        most = max(most, response.held)
    return ids | response.finish(), response.usage.tokens, most


@given(TEXTS, st.sampled_from(["json", "events", "aws"]), st.booleans(), st.sampled_from([7, 61, 1024, 1027, 2**16]))
def test_usage_and_ids_are_found_whatever_the_text_says_and_however_it_is_cut(text, form, in_ascii, size):
    call = {"type": "tool_use", "id": "call", "input": {"id": "decoy", "file_id": "decoy", "text": text}}
    message = {"id": "given", "content": [{"text": text}, call], "usage": {"input_tokens": 3, "output_tokens": 4}}
    event = {"type": "message_start", "message": message}
    data = {
        "json": json.dumps(message, ensure_ascii=in_ascii, indent=2).encode(),
        "events": f': a stray " in a comment\r\ndata: {json.dumps(event, ensure_ascii=in_ascii)}\r\n\r\n'.encode(),
        "aws": aws_event({"type": "ping"}) + aws_event(event),
    }[form]
    assert read(data, size, "application/vnd.amazon.eventstream" * (form == "aws"))[:2] == ({"given"}, 7)


@pytest.mark.parametrize("bulk", ["word " * 10**6, [-1.25e-7, 0.5] * 10**5], ids=["text", "numbers"])
def test_what_is_kept_does_not_grow_with_the_answer(bulk):
    data = json.dumps({"data": bulk, "usage": {"prompt_tokens": 5}}).encode()
    _, tokens, most = read(data, 2**16)
    assert (tokens, most < 2048) == (5, True)


def test_of_a_response_that_is_not_stored_only_what_could_be_loaded_is_remembered():
    cited = {"annotations": [{"container_id": "container", "file_id": "file"}]}
    output = [{"type": "reasoning", "id": "rs"}, {"type": "message", "id": "msg", "content": [cited]}]
    data = json.dumps({"id": "resp", "output": output}).encode()
    assert read(data, 50, is_stored=False)[0] == {"rs", "container", "file"}
    assert read(data, 50)[0] == {"resp", "msg", "rs", "container", "file"}


def test_the_endings_for_diff_are_those_that_a_rule_reads():
    paths = [f"/v1/{ending}" for ending in ENDINGS]
    assert all(endpoint_of(ModelApi.ANTHROPIC, HttpRequest("POST", path)) for path in paths)
    for ending, _ in model_endpoints._POSTED[ModelApi.ANTHROPIC]:
        assert any(map(ending.search, paths)), ending


@pytest.mark.parametrize("api", ModelApi)
def test_a_rule_can_read_each_of_its_standard_routes(api):
    for route in ModelRule(api, ("*",)).own_requests():
        assert endpoint_of(api, HttpRequest(route.methods[0], example_of(route.path))), route


@pytest.mark.parametrize(
    ("name", "tool"),
    [
        *((name, "open_web") for name in ("vendor/small:online", "small:ONLINE:free", "gpt-4o-search-preview")),
        *((name, "open_web") for name in ("gpt-5-search-api", "o3-deep-research", "sonar-pro", "groq/compound-mini")),
        ("vendor/small@preset/mine", "preset"),
        *((name, None) for name in ("~vendor/model", "gpt-rosalind-research", "claude-sonnet-4-5")),
    ],
)
def test_a_model_that_comes_with_a_hosted_tool_needs_that_tool(name, tool):
    model, rule = Operation(OperationKind.MODEL, name), ModelRule(ModelApi.OPENAI, ("*",), ("web_search",))
    assert rule.allows(model) == (tool is None)
    if tool:
        assert f"add {tool} to" in rule.advice(model)
        assert ModelRule(ModelApi.OPENAI, ("*",), (tool,)).allows(model)
