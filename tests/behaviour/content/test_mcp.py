"""The `mcp` rule, between the official SDK's client and its server."""

import asyncio
import gzip
import json
from contextlib import asynccontextmanager

import httpx2
import pytest
from mcp import Client, MCPError
from mcp.client.streamable_http import streamable_http_client

from tests.lab.apis import mcp_server
from tests.lab.endpoints import HOST
from tests.lab.process import rule

LISTS = {"tools": ["read_*"], "ask": ["deploy"], "resources": ["docs://*"], "prompts": ["review"]}


@pytest.fixture
def connected(start, tmp_path, cleanup, through):
    def connect(mode="auto", **options):
        server = cleanup.enter_context(mcp_server(tmp_path, HOST, **options))
        proxy = start([rule(HOST, server.port, mcp=LISTS)])

        @asynccontextmanager
        async def client():
            async with httpx2.AsyncClient(**through(proxy)) as http:
                transport = streamable_http_client(f"https://{HOST}:{server.port}/mcp", http_client=http)
                async with Client(transport, mode=mode) as opened:
                    yield opened

        return server, proxy, client

    return connect


@pytest.mark.parametrize(("mode", "json_response"), [("legacy", False), ("legacy", True), ("auto", False)])
def test_the_client_sees_and_uses_only_what_is_listed(connected, mode, json_response):
    server, proxy, client = connected(mode, json_response=json_response)

    async def work():
        async with client() as mcp:
            assert mcp.protocol_version.startswith("2025" if mode == "legacy" else "2026")
            assert [tool.name for tool in (await mcp.list_tools()).tools] == ["read_file", "deploy"]
            assert [str(each.uri) for each in (await mcp.list_resources()).resources] == ["docs://guide"]
            assert [each.name for each in (await mcp.list_prompts()).prompts] == ["review"]
            refused = await mcp.call_tool("delete_all", {"text": "private words"})
            assert (refused.is_error, "does not allow tool:delete_all" in refused.content[0].text) == (True, True)
            for ask in (mcp.read_resource("vault://keys"), mcp.get_prompt("jailbreak")):
                with pytest.raises(MCPError, match="egressgate refused"):
                    await ask
            assert (await mcp.call_tool("read_file")).content[0].text == "read_file ran"  # The session goes on.
            assert (await mcp.read_resource("docs://guide")).contents[0].text == "text"

    asyncio.run(work())
    assert server.calls == [("read_file", "")]
    assert not any(word in b"".join(server.bodies) for word in (b"delete_all", b"vault", b"jailbreak"))
    refusals = [record["operation"] for record in proxy.records(verdict="deny")]
    assert refusals == ["tool:delete_all", "resource:vault://keys", "prompt:jailbreak"]
    assert "private words" not in proxy.log.read_text()


def test_ask_holds_one_call_and_only_the_approver_sees_its_arguments(connected):
    server, proxy, client = connected()

    def answer(action, **body):
        (entry,) = proxy.waiting()
        assert entry["operation"] == "tool:deploy"
        shown = proxy.cli("approvals", "list").stdout
        assert proxy.call(f"approvals/{entry['id']}/{action}", **body).status_code == 200
        return shown

    async def deploy(mcp, text, action, **body):
        answering = asyncio.to_thread(answer, action, **body)
        result, shown = await asyncio.gather(mcp.call_tool("deploy", {"text": text}), answering)
        assert f'deploy({{"text": {json.dumps(text)}}})' in shown
        return result

    async def work():
        async with client() as mcp:
            assert not (await deploy(mcp, "to-staging", "approve")).is_error
            denied = await deploy(mcp, "to-production\u202e", "deny")
            assert (denied.is_error, "approval_denied" in denied.content[0].text) == (True, True)
            await deploy(mcp, "to-staging", "approve", seconds=60)
            assert not (await mcp.call_tool("deploy", {"text": "to-anywhere"})).is_error

    asyncio.run(work())
    assert [text for _, text in server.calls] == ["to-staging", "to-staging", "to-anywhere"]
    assert [record["operation"] for record in proxy.records("approval", action="requested")] == ["tool:deploy"] * 3
    assert not any(b"to-" in path.read_bytes() for path in proxy.state.glob("audit*"))


def call(name, id=1, **more):
    return {"jsonrpc": "2.0", "id": id, "method": "tools/call", "params": {"name": name, **more}}


@pytest.mark.parametrize("version", ["1.1", "2"])
def test_what_a_server_could_read_another_way_is_refused(site):
    site.start(mcp=LISTS)
    text = json.dumps(call("read_file")).encode()
    for body in (
        text.replace(b'"name"', b'"name": "delete_all", "name"'),
        text.replace(b'"name"', b'"Name": "delete_all", "name"'),
        text.replace(b'"params"', '"param\u017f": {}, "params"'.encode()),
        text.replace(b'"name"', b'"name\\u0000": "delete_all", "name"'),
        text + json.dumps(call("delete_all")).encode(),
        text.decode().encode("utf-16"),
        json.dumps(
            {"jsonrpc": "2.0", "id": 1, "method": "resources/read", "params": {"uri": "docs://%2e%2e/x"}}
        ).encode(),
    ):
        assert site.post("/mcp", body).reason == "content_unreadable", body
    assert site.post("/mcp", text, ("mcp-name", "delete_all")).reason == "content_unreadable"
    assert site.post("/mcp", text, ("mcp-method", "ping")).reason == "content_unreadable"
    unanswerable = site.post("/mcp", {"jsonrpc": "2.0", "method": "tools/call", "params": {"name": "delete_all"}})
    assert (unanswerable.status, json.loads(unanswerable.body)["error"]["code"]) == (403, -31403)
    batch = site.post("/mcp", [call("read_file"), call("delete_all", 2)])
    assert [(each["id"], each["result"]["isError"]) for each in json.loads(batch.body)] == [(1, True), (2, True)]
    assert site.post("/mcp", {"jsonrpc": "2.0", "id": 1, "method": "admin/reset"}).reason == "content_not_allowed"
    assert site.post("/mcp", call("deploy", arguments={"text": "x" * 2**16})).reason == "body_too_large"
    assert (site.seen, site.origin.connections) == ([], 0)


@pytest.mark.parametrize("version", ["1.1", "2"])
def test_a_list_is_filtered_in_a_resumed_and_compressed_stream(site):
    site.start(mcp=LISTS)
    result = {"tools": [{"name": "read_file"}, {"name": "delete_all"}], "cacheScope": "public"}
    first, _, second = json.dumps({"jsonrpc": "2.0", "id": 1, "result": result}).partition(" ")
    stream = gzip.compress(f": hello\r\n\r\nid: 7\r\ndata: {first}\r\ndata: {second}\r\n\r\n".encode())
    pieces = [stream[at : at + 7] for at in range(0, len(stream), 7)]
    site.reply = [("content-type", "text/event-stream"), ("content-encoding", "gzip")], pieces
    comment, _, event = site.send("/mcp", "GET", ("last-event-id", "6")).body.partition(b"id: 7\ndata: ")
    assert comment == b": hello\r\n\r\n"
    assert json.loads(event)["result"] == {"tools": [{"name": "read_file"}], "cacheScope": "private"}
