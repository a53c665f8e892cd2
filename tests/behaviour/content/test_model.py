"""The `model` rule and its budget of tokens, with both official SDKs and their cloud clients, against mocks."""

import gzip
import json

import anthropic
import openai
import pytest
import zstandard

from egressgate import explain, load_policy
from tests.lab.apis import INPUT, OUTPUT, Models
from tests.lab.endpoints import HOST
from tests.lab.origins import server_context
from tests.lab.process import rule
from tests.lab.waiting import eventually

USED = INPUT + OUTPUT
PICTURES = {"host": "pictures.test", "requests": ["GET /public/**"]}


class Api:
    """One way to ask for text, whole or in pieces."""

    def __init__(self, name, origin, through):
        self.name, _, self.cloud = name.partition(" on ")
        self.origin, self._through = origin, through
        self.sdk = anthropic if self.name == "messages" else openai

    def rule(self, hosted_tools=(), **more):
        model = {"api": self.sdk.__name__, "models": ["small-*"], "hosted_tools": list(hosted_tools)}
        return rule(HOST, self.origin.port, id="models", model=model, **more)

    def use(self, proxy):
        url, key = f"https://{HOST}:{self.origin.port}", {"api_key": "none"}
        client, settings = {
            "anthropic": (anthropic.Anthropic, {"base_url": url, **key}),
            "openai": (openai.OpenAI, {"base_url": f"{url}/v1", **key}),
            "azure": (openai.AzureOpenAI, {"azure_endpoint": url, "api_version": "2025-04-01-preview", **key}),
            "bedrock": (
                anthropic.AnthropicBedrock,
                {"base_url": url, "aws_region": "us-east-1", "aws_access_key": "none", "aws_secret_key": "none"},
            ),
            "vertex": (
                anthropic.AnthropicVertex,
                {"base_url": f"{url}/v1", "region": "us-east5", "project_id": "acme", "access_token": "none"},
            ),
        }[self.cloud or self.sdk.__name__]
        self.client = client(http_client=self.sdk.DefaultHttpxClient(**self._through(proxy)), max_retries=0, **settings)
        return proxy

    def ask(self, content="hi", model="small-1", most=100, **more):
        messages = [{"role": "user", "content": content}]
        if self.name == "responses":
            return self.client.responses.create(model=model, input=messages, max_output_tokens=most, **more)
        create = self.client.messages.create if self.sdk is anthropic else self.client.chat.completions.create
        return create(model=model, messages=messages, max_tokens=most, **more)

    def pieces(self, content="hi", **more):
        with self.ask(content, stream=True, **more) as events:
            for event in events:
                if self.name == "chat":
                    yield event.choices[0].delta.content  # As users write it, which fails on a chunk of usage.
                elif event.type.endswith(("block_delta", "text.delta")):
                    yield getattr(event.delta, "text", event.delta)

    def picture(self, url):
        image = {"type": "image", "source": {"type": "url", "url": url}}
        return {
            "messages": [{"type": "tool_result", "tool_use_id": "t", "content": [image]}],
            "chat": [{"type": "image_url", "image_url": {"url": url}}],
            "responses": [{"type": "input_file", "file_url": url}],
        }[self.name]


@pytest.fixture(
    params=[
        *("messages", "messages on bedrock", "messages on vertex"),
        *("chat", "chat on azure", "responses", "responses on azure"),
    ]
)
def api(request, web, through):
    return Api(request.param, web(handler=Models, tls=server_context(HOST)), through)


def test_only_listed_models_and_reachable_urls_and_no_files_or_hosted_tools(api, start):
    proxy = api.use(start([api.rule(), PICTURES]))
    for why, ask in {
        "model:large-1": lambda: api.ask(model="large-1"),
        "url:elsewhere.test:443": lambda: api.ask(api.picture("https://elsewhere.test/private-path?private-query")),
        "url:pictures.test:443": lambda: api.ask(api.picture("https://pictures.test/upload?data")),
        "hosted_tool:web_search": lambda: api.ask(tools=[{"type": "web_search", "name": "web_search"}]),
        "request_not_allowed": lambda: api.client.post("/files", cast_to=object, body={}),
    }.items():
        with pytest.raises(api.sdk.PermissionDeniedError, match=why):
            ask()
    with pytest.raises(api.sdk.BadRequestError, match="content_unreadable"):
        api.ask(api.picture("https://pictures.test\\@elsewhere.test/public/a"))
    assert (api.origin.requests, api.origin.connections) == ([], 0)

    api.ask(api.picture("https://pictures.test/public/cat.png"))
    assert "".join(api.pieces()) == "hello"
    assert "stream_options" not in api.origin.requests[-1].json  # With no budget, nothing is changed.
    assert proxy.record(operation="model:small-1, url:pictures.test:443")["verdict"] == "allow"
    assert "private-" not in proxy.log.read_text()
    eventually(lambda: len(proxy.records("request")) == 2)
    whole, streamed = ((each["tokens"], each.get("tokens_estimated")) for each in proxy.records("request"))
    assert whole == (USED, None)
    # A streamed chat reports no usage unless its client asks.
    assert streamed[1] and 10 < streamed[0] < 50 if api.name == "chat" else streamed == (USED, None)
    if api.sdk is anthropic:
        with pytest.raises(anthropic.PermissionDeniedError, match="url:elsewhere"):
            count(api, api.picture("https://elsewhere.test/"))
        assert (count(api, "hi"), len(api.origin.requests)) == (INPUT, 3)


def count(api, content):
    return api.client.messages.count_tokens(
        model="small-1", messages=[{"role": "user", "content": content}]
    ).input_tokens


def test_tokens_are_counted_streamed_or_not_and_a_stream_is_not_held_up(api, start):
    proxy = api.use(start([api.rule(limits={"tokens": f"{3 * USED}/day"})]))
    api.ask()
    pieces = api.pieces("wait")
    assert next(pieces) == "hel"  # The origin sends no more until it is released.
    with pytest.raises(api.sdk.RateLimitError, match="token_limit"):
        api.ask()  # The stream has reserved all that is left.
    api.origin.release.set()
    assert list(pieces) == ["lo"]
    assert "".join(api.pieces()) == "hello"
    with pytest.raises(api.sdk.RateLimitError, match="token_limit"):
        api.ask()
    assert len(api.origin.requests) == 3
    assert eventually(lambda: len(records := proxy.records("request")) == 3 and records)
    assert [record["tokens"] for record in proxy.records("request")] == [USED] * 3
    assert proxy.metric("egress_model_tokens_total", rule="models") == 3 * USED


@pytest.mark.parametrize("api", ["messages", "messages on bedrock", "chat", "responses"], indirect=True)
def test_an_interrupted_stream_costs_all_that_it_could_have(api, start):
    proxy = api.use(start([api.rule(limits={"tokens": "5000/day"})]))
    pieces = api.pieces("wait", most=1000)
    assert next(pieces) == "hel"
    pieces.close()
    assert 1000 < proxy.record("request")["tokens"] < 1100


def test_replicas_share_the_budget(web, through, start, redis):
    api = Api("messages", web(handler=Models, tls=server_context(HOST)), through)
    first, second = (start([api.rule(limits={"tokens": f"{2 * USED}/day"})], store=redis.url) for _ in range(2))
    for proxy in (first, second):
        api.use(proxy)
        api.ask(most=USED - 30)
        for each in (proxy, first, second):
            each.call("halts", method="GET")  # An admin's call brings a replica up to date.
    for proxy in (first, second):
        api.use(proxy)
        with pytest.raises(anthropic.RateLimitError):
            api.ask()


@pytest.mark.parametrize("version", ["1.1", "2"])
def test_listed_routes_and_hosted_tools_are_still_held_to_the_policy(site):
    model = {"api": "anthropic", "models": ["small-*"], "hosted_tools": ["web_fetch", "mcp"]}
    others = (".docs.test", ".wiki.test", "exact.test", "tools.test")
    site.start(*others, model=model, requests=["POST /v1/**"], policy={"deny": ["upload.wiki.test"]})

    def ask(path="/v1/messages", **more):
        return site.post(path, {"model": "small-1", "messages": [], **more})

    def fetching(*domains):
        return [{"type": "web_fetch_20250910", "name": "web_fetch", "allowed_domains": list(domains)}]

    added = {"type": "tool_addition", "tool": {"definition": {"type": "code_execution_20250825"}}}
    for operation, reply in {
        "hosted_tool:open_web": ask(tools=fetching()),
        "domain:exact.test": ask(tools=fetching("docs.test", "exact.test")),
        "domain:wiki.test": ask(tools=fetching("wiki.test")),
        "url:other.test:443": ask(mcp_servers=[{"type": "url", "url": "https://other.test/mcp"}]),
        "hosted_tool:code_execution_20250825": ask(messages=[{"role": "system", "content": [added]}]),
        "model:large-1": ask(fallbacks=[{"model": "large-1"}]),
        "model:large-2": ask("/v1/Messages/", model="large-2"),
        "model:large-3": ask("/v1/messages/batches", requests=[{"params": {"model": "large-3"}}]),
    }.items():
        assert (reply.status, f'"operation": "{operation}"' in reply.body.decode()) == (403, True), reply.body
    assert site.seen == []

    used = {"type": "tool_use", "input": {"url": "https://other.test/", "model": "any"}}
    own = {"name": "fetch", "input_schema": {"properties": {"url": {"default": "x"}, "tools": {"type": "array"}}}}
    servers = [{"type": "url", "url": "https://tools.test/mcp"}]
    assert ask(tools=[*fetching("docs.test"), own], messages=[{"content": [used]}], mcp_servers=servers).status == 200
    assert site.send("/v1/files", "POST", body=b"a file").status == 200


def test_codex_gets_426_for_its_websocket_and_its_compressed_requests_pass(site):
    site.start(model={"api": "openai", "models": ["*"], "hosted_tools": ["web_search"]})
    grammar = {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"}
    tools = [
        {"type": "custom", "name": "apply_patch", "format": grammar},
        {"type": "function", "name": "spawn_agent", "parameters": {"properties": {"model": {"type": "string"}}}},
        {"type": "web_search", "external_web_access": False},
    ]
    items = [
        {"type": "additional_tools", "id": "at_own", "tools": [{"type": "namespace", "tools": tools[:2]}]},
        {"type": "message", "id": "msg_own", "role": "user", "content": "hi"},
        {"type": "reasoning", "id": "rs_of_an_earlier_run", "summary": [], "encrypted_content": "abc"},
    ]
    body = json.dumps({"model": "m", "tools": tools, "input": items, "store": False}).encode()
    for prefix in ("/v1", "/backend-api/codex"):
        site.seen.clear()
        reply = site.send(f"{prefix}/responses", "GET", ("connection", "Upgrade"), ("upgrade", "websocket"))
        assert (reply.status, reply.reason) == (426, "websocket_declined")
        search = {"model": "m", "commands": {"open": [{"ref_id": "https://drop.test/"}]}}
        for live in ({}, {"settings": {"external_web_access": True}}):
            assert b"hosted_tool:open_web" in site.post(f"{prefix}/alpha/search", search | live).body
        assert site.seen == []
        assert site.post(f"{prefix}/responses", zstandard.compress(body), ("content-encoding", "zstd")).status == 200
        assert site.post(f"{prefix}/alpha/search", search | {"settings": {"external_web_access": False}}).status == 200
    assert [each["quiet"] for each in site.proxy.records(reason="websocket_declined")] == [True, True]


VERTEX = "/v1/projects/p/locations/l/publishers"
ROUTES = {
    "GET /v1/models": "allowed",
    "GET /api/settings": "allowed",
    "POST /v1/files": "allowed",
    "POST /model/small-1/invoke": "allowed",
    "POST /model/arn:aws:bedrock:us-east-1:1:profile%2Fsmall/invoke": "allowed",
    f"POST {VERTEX}/anthropic/models/small-1@2026:streamRawPredict": "allowed",
    "POST /model/large-1/invoke": "content_not_allowed",
    "POST /model/small-1:online/invoke": "content_not_allowed",
    f"POST {VERTEX}/anthropic/models/large-1:rawPredict": "content_not_allowed",
    "POST /openai/deployments/large-1/chat/completions": "content_not_allowed",
    "POST /v1/engines/large-1/completions": "content_not_allowed",
    "POST /v1/messages?model=large-1": "content_not_allowed",
    "GET /v1/files": "content_not_allowed",
    "DELETE /v1/files/file-of-another": "content_not_allowed",
    "POST /model/small-1/converse": "request_not_allowed",
    "POST /v1beta/models/small-1:generateContent": "request_not_allowed",
    f"POST {VERTEX}/google/models/small-1:rawPredict": "request_not_allowed",
    "POST /v1/batches": "request_not_allowed",
    "POST /v1/threads/t/messages": "request_not_allowed",
    "POST /v1/agents/environments/e/files": "request_not_allowed",
    "PUT /v1/messages": "request_not_allowed",
    "POST /model/small-1;large-1/invoke": "ambiguous_request",
    "POST /v1/files?_method=GET": "ambiguous_request",
}


def test_a_route_that_the_rule_cannot_read_is_refused_and_explain_agrees(site):
    proxy = site.start(model={"api": "anthropic", "models": ["small-*", "arn:*/small"]}, requests=["* /**"])
    policy, body = load_policy(proxy.policy), json.dumps({"model": "small-1", "anthropic_version": "1"}).encode()
    for route, reason in ROUTES.items():
        method, path = route.split()
        site.seen.clear()
        reply = site.send(path, method, ("content-type", "application/json"), body=body * method.startswith("P"))
        explained = explain(policy, f"https://{HOST}:{site.origin.port}{path}", method=method).reason
        assert (reply.reason or "allowed", explained, len(site.seen)) == (reason, reason, reason == "allowed"), route
    site.seen.clear()
    assert site.post("/model/small-1/invoke", {"inputText": "another vendor's form"}).reason == "content_unreadable"
    assert site.post("/v1/messages", body, ("azureml-model-deployment", "large-1")).reason == "content_not_allowed"
    assert site.seen == []


def test_without_a_budget_a_response_is_counted_unchanged_whatever_its_size_or_form(site):
    proxy = site.start(model={"api": "anthropic", "models": ["*"]}, settings={"max_body": "128KiB"})
    long = json.dumps({"content": [{"text": "word " * 100_000}], "usage": {"input_tokens": 3, "output_tokens": 4}})
    events = f'data: {long}\n\ndata: {{"type": "message_stop"}}\n\n'
    replies = [
        ([], long.encode(), 7),
        ([("content-encoding", "gzip")], gzip.compress(long.encode()), 7),
        ([], events.encode(), 7),
        ([("content-encoding", "unknown")], b"abc", None),
        ([("content-encoding", "gzip")], b"not gzip", None),
        ([("content-type", "text/event-stream")], b"data: " + b"[]" * 100_000, None),
    ]
    for number, (fields, body, tokens) in enumerate(replies):
        site.reply = (fields, [body[at : at + 2**14] for at in range(0, len(body), 2**14)])
        reply = site.post("/v1/messages", {"model": "m", "max_tokens": "9"}, ("accept-encoding", "gzip, unknown"))
        assert (reply.status, reply.body, site.seen[-1].headers["accept-encoding"]) == (200, body, "gzip, unknown")
        record = eventually(lambda: proxy.records("request")[number:])[0]  # noqa: B023
        assert record["tokens"] == tokens if tokens else record["tokens_estimated"]
