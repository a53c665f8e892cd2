"""An agent may name only the stored ids that it was given, with the official SDKs against a mock."""

import json
import secrets

import anthropic
import openai
import pytest

from tests.lab.apis import Models
from tests.lab.endpoints import HOST
from tests.lab.origins import server_context
from tests.lab.process import rule


class Storing(Models):
    """It stores everything under a new id, and repeats what a client could choose."""

    def do_GET(self):
        self.send_json({"id": "file-planted"})

    do_DELETE = do_GET

    def do_POST(self):
        if "multipart" not in self.headers.get("content-type", ""):
            return super().do_POST()
        b"".join(self.body())
        return self.send_json({"id": f"file-{secrets.token_hex()}"})

    def _conversations(self, asked):
        return {"id": f"conv_{secrets.token_hex()}"}, []

    def _responses(self, asked):
        item = {"type": "message", "id": f"msg_{secrets.token_hex()}", "role": "assistant", "content": []}
        response = {"id": f"resp_{secrets.token_hex()}", "output": [item], "metadata": asked.get("metadata")}
        return response, [{"type": "response.completed", "response": response}]

    def _messages(self, asked):
        blocks = [{"type": "tool_use", "id": "t", "name": "a", "input": {"file_id": "file-planted"}}]
        return {"id": f"msg_{secrets.token_hex()}", "content": blocks, "container": {"id": "container_1"}}, []


@pytest.fixture
def origin(web):
    return web(handler=Storing, tls=server_context(HOST))


@pytest.fixture
def rules(origin):
    def rules(api="openai", to=origin, **more):
        model = {"api": api, "models": ["*"], "hosted_tools": ["code_execution"], **more}
        return [rule(HOST, to.port, model=model, requests=["* /v1/**"])]

    return rules


@pytest.fixture
def client(origin, through):
    def client(proxy, agent, sdk=openai, to=origin):
        token = proxy.call("tokens", agent=agent, principal="someone@corp.example").json()["token"]
        http = sdk.DefaultHttpxClient(**through(proxy) | {"proxy": proxy.url.replace("//", f"//{agent}:{token}@")})
        kind, prefix = (openai.OpenAI, "/v1") if sdk is openai else (anthropic.Anthropic, "")
        return kind(http_client=http, base_url=f"https://{HOST}:{to.port}{prefix}", api_key="none", max_retries=0)

    return client


def uses_of_what_is_stored(owner):
    """Store one thing of each kind, and return the ways to name them."""
    file = owner.files.create(file=b"text", purpose="user_data").id
    conversation, response = owner.conversations.create().id, owner.responses.create(model="m", input="hi")
    (streamed,) = owner.responses.create(model="m", input="hi", stream=True)
    content = [{"type": "input_file", "file_id": file}]
    return [
        lambda c: c.responses.create(model="m", input=[{"role": "user", "content": content}]),
        lambda c: c.responses.create(model="m", input="hi", previous_response_id=response.id),
        lambda c: c.responses.create(model="m", input="hi", previous_response_id=streamed.response.id),
        lambda c: c.responses.create(model="m", input="hi", conversation={"id": conversation}),
        lambda c: c.responses.create(model="m", input=[{"type": "item_reference", "id": response.output[0].id}]),
        lambda c: c.conversations.items.create(conversation, items=[]),
        lambda c: c.responses.retrieve(response.id),
        lambda c: c.responses.cancel(response.id),
        lambda c: c.files.content(file),
        lambda c: c.files.delete(file),
    ]


def assert_refused(origin, client, uses):
    before = len(origin.requests)
    for use in uses:
        with pytest.raises((openai.PermissionDeniedError, anthropic.PermissionDeniedError), match="stored_id:"):
            use(client)
    assert len(origin.requests) == before


def test_ids_are_their_agents_alone_and_outlast_the_proxy(start, rules, client, origin):
    proxy = start(rules())
    uses = uses_of_what_is_stored(client(proxy, "first"))
    proxy.stop()
    proxy.start()
    owner, other = client(proxy, "first"), client(proxy, "second")
    assert_refused(origin, other, [*uses, lambda c: c.files.list()])
    for use in uses:
        use(owner)
    proxy.reload(json.dumps({"egress": {"allow": rules(shared_ids=True)}}))
    for use in uses:
        use(other)


def test_a_replica_knows_an_id_as_soon_as_the_client_does(start, rules, client, origin, redis):
    proxies = [start(rules(), store=redis.url) for _ in range(2)]
    clients, previous = [client(proxy, "first") for proxy in proxies], None
    for each in clients * 4:
        previous = each.responses.create(model="m", input="hi", previous_response_id=previous).id
    assert_refused(origin, client(proxies[0], "second"), [lambda c: c.responses.retrieve(previous)])


def test_an_id_that_the_agent_had_repeated_or_got_elsewhere_was_not_given(start, rules, client, origin, web):
    elsewhere = web(handler=Storing, tls=server_context(HOST))
    proxy = start([*rules(), *rules("anthropic", elsewhere)])
    agent, claude = client(proxy, "first"), client(proxy, "first", anthropic, elsewhere)
    agent.responses.create(model="m", input="hi", metadata={"file_id": "file-planted", "id": "file-planted"})
    agent.files.content(agent.files.create(file=b"text", purpose="user_data").id)

    def ask(c, **more):
        return c.beta.messages.create(model="m", max_tokens=9, messages=[], **more)

    first = ask(claude, thread={"type": "create"})
    ask(claude, container="container_1", thread={"type": "continue", "previous_message_id": first.id})
    ask(claude, diagnostics={"previous_message_id": "msg_of_a_forgotten_run"})
    assert_refused(origin, agent, [lambda c: c.files.content("file-planted"), lambda c: c.files.content(first.id)])
    assert_refused(elsewhere, claude, [lambda c: ask(c, container="file-planted")])
