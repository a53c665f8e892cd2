"""Mocks of a forge's API and of two model providers, and a real MCP server."""

import base64
import json
import socket
import struct
import threading
import zlib
from contextlib import contextmanager

import uvicorn
from mcp.server import MCPServer
from mcp.server.transport_security import TransportSecuritySettings

from tests.lab.origins import CA, Handler
from tests.lab.ports import free_port
from tests.lab.waiting import eventually

INPUT, OUTPUT = 30, 12
"""The tokens that every answer of the models reports."""


class JsonHandler(Handler):
    """It keeps each request's parsed body, as `json` on what the server remembers."""

    def do_POST(self):
        self.server.requests[-1].json = asked = json.loads(b"".join(self.body()) or b"{}")
        self.respond(asked)

    do_PUT = do_PATCH = do_POST

    def send_json(self, value):
        self.answer(json.dumps(value).encode(), **{"Content-Type": "application/json"})


class Forge(JsonHandler):
    def respond(self, asked):
        query = asked.get("query", "")
        repository = {
            "id": "R_1",
            "name": "app",
            "owner": {"login": "acme"},
            "viewerPermission": "WRITE",
            "defaultBranchRef": {"name": "main"},
        }
        if "createPullRequest" in query:
            data = {"createPullRequest": {"pullRequest": {"id": "PR_1", "url": "https://git.test/acme/app/pull/1"}}}
        elif "pullRequests(" in query:
            data = {"repository": {"pullRequests": {"nodes": []}, "defaultBranchRef": {"name": "main"}}}
        elif "pullRequest(" in query:
            state = {"id": "PR_1", "number": 1, "state": "OPEN", "mergeStateStatus": "CLEAN", "baseRefName": "main"}
            data = {"repository": {"pullRequest": state}}
        elif "__type" in query:
            data = {}
        else:
            data = {"repository": repository}
        self.send_json({"data": data})


def aws_event(value):
    """Return one message of AWS's binary event stream, as Bedrock sends it."""
    named = {b":event-type": b"chunk", b":content-type": b"application/json", b":message-type": b"event"}
    headers = b"".join(b"%c%s\x07%s%s" % (len(k), k, len(text).to_bytes(2), text) for k, text in named.items())
    payload = json.dumps({"bytes": base64.b64encode(json.dumps(value).encode()).decode(), "p": "abc"}).encode()
    prelude = struct.pack(">II", 16 + len(headers) + len(payload), len(headers))
    message = prelude + zlib.crc32(prelude).to_bytes(4) + headers + payload
    return message + zlib.crc32(message).to_bytes(4)


class Models(JsonHandler):
    """Both APIs, in their cloud forms too.

    A stream whose prompt is "wait" stops after its first text, until the server's `release` is set.
    """

    def respond(self, asked):
        route = self.path.partition("?")[0].rpartition("/")[2]
        is_binary = route == "invoke-with-response-stream"
        if route.startswith("count"):
            return self.send_json({"input_tokens": INPUT, "inputTokens": INPUT})
        if "anthropic_version" in asked:
            route, asked = "messages", asked | {"model": "the-path's"}
        whole, events = getattr(self, f"_{route}", lambda asked: ({}, []))(asked)
        if not (asked.get("stream") or is_binary):
            return self.send_json(whole)
        self.send_response(200)
        self.send_header("Content-Type", "application/vnd.amazon.eventstream" if is_binary else "text/event-stream")
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        for event in events:
            name = f"event: {event['type']}\n" if "type" in event else ""
            data = f"{name}data: {event if isinstance(event, str) else json.dumps(event)}\n\n".encode()
            data = aws_event(event) if is_binary else data
            self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))
            if '"hel"' in json.dumps(event) and '"wait"' in json.dumps(asked):
                self.server.release.wait(60)
        return self.wfile.write(b"0\r\n\r\n")

    def _messages(self, asked):
        usage = {"input_tokens": INPUT - 20, "cache_read_input_tokens": 20, "output_tokens": 1}
        message = {"id": "m", "type": "message", "role": "assistant", "model": asked["model"], "content": []}
        deltas = ({"type": "text_delta", "text": text} for text in ("hel", "lo"))
        return message | {"content": [{"type": "text", "text": "hello"}], "usage": usage | {"output_tokens": OUTPUT}}, [
            {"type": "message_start", "message": message | {"usage": usage}},
            {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
            *({"type": "content_block_delta", "index": 0, "delta": delta} for delta in deltas),
            {"type": "content_block_stop", "index": 0},
            {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": OUTPUT}},
            {"type": "message_stop"},
        ]

    def _completions(self, asked):
        usage = {"prompt_tokens": INPUT, "completion_tokens": OUTPUT, "prompt_tokens_details": {"cached_tokens": 20}}
        chunks = [{"choices": [{"index": 0, "delta": {"content": text}}], "usage": None} for text in ("hel", "lo")]
        chunks += [{"choices": [], "usage": usage}] * bool(asked.get("stream_options", {}).get("include_usage"))
        choice = {"index": 0, "message": {"role": "assistant", "content": "hello"}}
        return {"choices": [choice], "usage": usage}, [*chunks, "[DONE]"]

    def _responses(self, asked):
        output = [{"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "hello"}]}]
        response = {"id": "r", "output": output, "usage": {"input_tokens": INPUT, "output_tokens": OUTPUT}}
        deltas = [{"type": "response.output_text.delta", "delta": text} for text in ("hel", "lo")]
        return response, [*deltas, {"type": "response.completed", "response": response}]


@contextmanager
def mcp_server(folder, name, host="127.0.0.1", **options):
    """Serve three tools, two resources and two prompts. `calls` has what reached them, and `bodies` all that came."""
    server, calls, bodies = MCPServer("tools", log_level="ERROR"), [], []

    def add_tool(tool):
        def run(text: str = "") -> str:
            calls.append((tool, text))
            return f"{tool} ran"

        server.tool(name=tool)(run)

    for tool in ("read_file", "deploy", "delete_all"):
        add_tool(tool)
    for uri in ("docs://guide", "vault://keys"):
        server.resource(uri, name=uri)(lambda: "text")
    for prompt in ("review", "jailbreak"):
        server.prompt(name=prompt)(lambda: "text")
    security = TransportSecuritySettings(enable_dns_rebinding_protection=False)
    app = server.streamable_http_app(transport_security=security, **options)

    async def recording(scope, receive, send):
        async def received():
            bodies.append((message := await receive()).get("body", b""))
            return message

        await app(scope, received, send)

    CA.issue_cert(name).private_key_and_cert_chain_pem.write_to_path(pem := folder / "mcp.pem")
    config = uvicorn.Config(recording, ssl_certfile=pem, log_level="critical", timeout_graceful_shutdown=1, ws="none")
    running, listener = uvicorn.Server(config), socket.create_server((host, free_port()))
    running.port, running.calls, running.bodies = listener.getsockname()[1], calls, bodies
    thread = threading.Thread(target=running.run, args=([listener],), daemon=True)
    thread.start()
    eventually(lambda: running.started)
    try:
        yield running
    finally:
        running.should_exit = True
        thread.join()
