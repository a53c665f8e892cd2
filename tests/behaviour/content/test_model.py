"""The `model` rule and its budget of tokens, with both official SDKs against mocks."""

import anthropic
import openai
import pytest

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
        self.name, self.origin, self._through = name, origin, through
        self.sdk = anthropic if name == "messages" else openai

    def rule(self, hosted_tools=(), **more):
        model = {"api": self.sdk.__name__, "models": ["small-*"], "hosted_tools": list(hosted_tools)}
        return rule(HOST, self.origin.port, id="models", model=model, **more)

    def use(self, proxy):
        url = f"https://{HOST}:{self.origin.port}" + "/v1" * (self.sdk is openai)
        settings = {"base_url": url, "api_key": "none", "max_retries": 0}
        client = anthropic.Anthropic if self.sdk is anthropic else openai.OpenAI
        self.client = client(http_client=self.sdk.DefaultHttpxClient(**self._through(proxy)), **settings)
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


@pytest.fixture(params=["messages", "chat", "responses"])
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
