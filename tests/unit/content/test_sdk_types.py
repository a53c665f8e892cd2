"""Every field and every type that the official SDKs can send is passed or judged on purpose.

The test builds a request for each place that the SDKs' own types describe, and compares what the reader finds in it
with `sdk_types.yaml`. When an SDK gains a name, read what it does, teach the reader if need be, and list it there.
"""

import json
from collections import defaultdict, deque
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Literal, get_args, get_origin

import pytest
import yaml
from anthropic.types import message_count_tokens_params, message_create_params
from anthropic.types.beta import message_count_tokens_params as beta_count_params
from anthropic.types.beta import message_create_params as beta_create_params
from openai.types import completion_create_params, embedding_create_params, image_generate_params
from openai.types import moderation_create_params as moderation_params
from openai.types.audio import speech_create_params
from openai.types.chat import completion_create_params as chat_params
from openai.types.responses import input_token_count_params, response_compact_params, response_create_params
from typing_extensions import get_type_hints, is_typeddict

from egressgate.proxy.content.errors import Unreadable
from egressgate.proxy.content.model import ModelRequest
from egressgate.proxy.policy.content_rules import ModelApi, undated
from egressgate.proxy.policy.model_endpoints import EndpointAction, ModelEndpoint

REQUESTS = {
    ModelApi.ANTHROPIC: (
        *(message_create_params.MessageCreateParamsStreaming, beta_create_params.MessageCreateParamsStreaming),
        *(message_count_tokens_params.MessageCountTokensParams, beta_count_params.MessageCountTokensParams),
    ),
    ModelApi.OPENAI: (
        *(response_create_params.ResponseCreateParamsStreaming, response_compact_params.ResponseCompactParams),
        *(input_token_count_params.InputTokenCountParams, chat_params.CompletionCreateParamsStreaming),
        *(completion_create_params.CompletionCreateParamsStreaming, embedding_create_params.EmbeddingCreateParams),
        *(image_generate_params.ImageGenerateParamsStreaming, speech_create_params.SpeechCreateParams),
        moderation_params.ModerationCreateParams,
    ),
}
FREE_FORM = {"model": "a b", "url": "not one", "tools": "none", "file_id": 1}
"""Where a client may put any JSON, none of this may be taken for a request's own keys."""
hints = cache(get_type_hints)


def forms(hint, key):
    """Yield each form that a value may take: a class or a sample, with the function that puts it in its place."""
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is Literal:
        yield arguments[0], lambda value: value
    elif origin is dict:
        for form, place in forms(arguments[1], key):
            yield (FREE_FORM, place) if form is FREE_FORM else (form, lambda value, place=place: {"a": place(value)})
    elif arguments:
        is_list = isinstance(origin, type) and issubclass(origin, Iterable)
        for form, place in (each for argument in arguments for each in forms(argument, key)):
            yield form, (lambda value, place=place: [place(value)]) if is_list else place
    elif hint is not type(None):
        text = "https://a.test/" if key.endswith("url") else "skill.test"
        yield hint if is_typeddict(hint) else {str: text, object: FREE_FORM}.get(hint, 1), lambda value: value


def findings(api):
    """Return what the reader finds because of each name. A type is `<type>`, and a field is `owner.field`."""

    def read(request):
        body = json.dumps({"model": "m"} | request).encode()
        try:
            operations = ModelRequest(api, ModelEndpoint(EndpointAction.INFERENCE), body).operations
        except Unreadable as error:
            pytest.fail(f"{body} is refused, because {error}")
        return {(each.kind.value, undated(each.name)) for each in operations}

    def note(name, operations):
        found[name] |= {tool if kind == "hosted_tool" else kind.upper() for kind, tool in operations}

    found, seen = defaultdict(set), set()
    queue = deque((shape, ("request",), lambda value: value, read({})) for shape in REQUESTS[api])
    while queue:
        shape, path, place, outside = queue.popleft()
        if (shape, path[-2:]) in seen:
            continue
        seen.add((shape, path[-2:]))
        literals = [each for each in (hints(shape).get("type"), *get_args(hints(shape).get("type"))) if each]
        kinds = [kind for each in literals if get_origin(each) is Literal for kind in get_args(each)]
        for kind in kinds:
            note(f"<{kind}>", read(place({"type": kind})) - outside)
        base = {"type": kinds[0]} if kinds else {"content": "text"} if "role" in hints(shape) else {}
        base |= {"model": "m"} if "model" in hints(shape) else {}
        before = read(place(base))
        for key, hint in hints(shape).items():
            name = f"{undated(kinds[0]) if kinds else path[-1]}.{key}"
            for form, wrap in forms(hint, key) if key != "type" or not kinds else ():

                def inside(value, place=place, base=base, key=key, wrap=wrap):
                    return place(base | {key: wrap(value)})

                after = read(inside({} if is_typeddict(form) else form))
                note(name, after - before)
                if is_typeddict(form):
                    queue.append((form, (*path, key), inside, after))
    return found


@pytest.mark.parametrize("api", ModelApi)
def test_all_that_the_sdk_knows_is_passed_or_judged_on_purpose(api):
    listed, found = (
        yaml.safe_load(Path(__file__).with_name("sdk_types.yaml").read_text())[api],
        findings(api),
    )
    assert {name: " ".join(sorted(kinds)) for name, kinds in found.items() if kinds} == listed["judged"]
    passed = {name.rpartition(".")[2] for name, kinds in found.items() if not kinds}
    assert sorted(passed - set(listed["passed"].split())) == []
