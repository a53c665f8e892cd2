import json
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from websockets.sync.server import serve

from tests.lab.needs import unavailable
from tests.lab.origins import CA, Handler
from tests.lab.process import ROOT

PYTHON = (sys.executable, "-c")
UPLOADS = {
    "requests": "import requests; print(requests.post(url, data=body).json()['size'])",
    "httpx": "import httpx; print(httpx.post(url, content=body).json()['size'])",
    "aiohttp": """
import aiohttp, asyncio, io
async def main():
    async with aiohttp.ClientSession(trust_env=True) as session, session.post(url, data=io.BytesIO(body)) as response:
        print((await response.json(content_type=None))["size"])
asyncio.run(main())
""",
}
FETCH = """
fetch(`https://${process.argv[1]}/`, {method: "POST", body: "x".repeat(3000000)})
    .then(response => response.json()).then(answer => console.log(answer.size))
"""
JAVA = """
import java.net.URI;
import java.net.http.*;

class Upload {
    public static void main(String[] hosts) throws Exception {
        var request = HttpRequest.newBuilder(URI.create("https://" + hosts[0] + "/"))
            .POST(HttpRequest.BodyPublishers.ofString("x".repeat(3000000))).build();
        System.out.println(HttpClient.newHttpClient().send(request, HttpResponse.BodyHandlers.ofString()).body());
    }
}
"""
CHAT = """
import openai, sys, urllib.request
client = openai.OpenAI(base_url=f"https://{sys.argv[1]}/v1", api_key="none", max_retries=0)
for chunk in client.chat.completions.create(model="any", messages=[], stream=True):
    print(chunk.choices[0].delta.content, end="")
    urllib.request.urlopen(f"https://{sys.argv[1]}/next").read()
"""
GRPC = """
import grpc, queue, sys
channel = grpc.secure_channel(sys.argv[1] + ":443", grpc.ssl_channel_credentials())
reply, call = channel.unary_unary("/Lab/Echo").with_call(b"x" * 3000000, timeout=60)
print(len(reply), dict(call.trailing_metadata())["size"])
said = queue.Queue()
replies = channel.stream_stream("/Lab/Chat")(iter(said.get, None), timeout=60)
for word in (b"one", b"two"):
    said.put(word)
    print(next(replies).decode())
said.put(b"bye")
print(replies.code().name, replies.details())
said.put(None)
for method in sys.argv[2:]:
    channel.unary_unary(method)(b"", timeout=60)
"""
WEBSOCKET = """
import sys
from websockets.sync.client import connect
with connect(sys.argv[1]) as peer:
    for message in ("hello", b"x" * 900000):
        peer.send(message)
        print(peer.recv() == message)
"""


@pytest.mark.parametrize("row", UPLOADS)
def test_python(site, row):
    code = f"import sys; url, body = 'https://' + sys.argv[1], b'x' * 3000000\n{UPLOADS[row]}"
    assert site.works(*PYTHON, code, "allowed.test") == "3000000\n"
    site.is_refused(row, *PYTHON, code, "denied.test")


def test_nodes_fetch_which_ignores_the_variables(site):
    node, unset = ("node", "-e", FETCH), {"NODE_USE_ENV_PROXY": ""}  # Before version 22 it means nothing.
    assert site.works(*node, "allowed.test", via="direct", **unset) == "3000000\n"
    site.is_refused("Node's fetch, before 22.21", *node, "denied.test", **unset)


def test_a_new_nodes_fetch(site):
    if not (node := ROOT / ".venv/node/bin/node").exists():
        unavailable(f"there is no {node}: see .ci/run")
    assert "3000000\n" in site.works(str(node), "-e", FETCH, "allowed.test")
    site.is_refused("Node's fetch, newer", str(node), "-e", FETCH, "denied.test")


def test_javas_http_client(site):
    (site.folder / "Upload.java").write_text(JAVA)
    assert '"size": 3000000' in site.works("java", "Upload.java", "allowed.test")
    site.is_refused("Java's HttpClient", "java", "Upload.java", "denied.test")


def test_the_openai_sdk_gets_each_piece_before_the_next_is_sent(bench, web):
    asked = threading.Semaphore(0)

    class Model(Handler):
        def do_GET(self):
            asked.release()
            self.answer(b"")

        def do_POST(self):
            list(self.body())
            self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nConnection: close\r\n\r\n")
            for word in ("one ", "two ", "three"):
                self.wfile.write(f"data: {json.dumps({'choices': [{'delta': {'content': word}}]})}\n\n".encode())
                assert asked.acquire(timeout=20)
            self.wfile.write(b"data: [DONE]\n\n")
            self.close_connection = True

    bench.start(web(handler=Model, port=443, tls=bench.tls))
    assert bench.works(*PYTHON, CHAT, "allowed.test") == "one two three"
    bench.is_refused("OpenAI SDK, streaming", *PYTHON, CHAT, "denied.test")


def test_grpcio(bench, cleanup):
    calls = []

    def echo(request, context):
        calls.append(request)
        context.set_trailing_metadata([("size", str(len(request)))])
        return request

    def chat(requests, context):
        for request in requests:
            if request == b"bye":
                context.abort(grpc.StatusCode.NOT_FOUND, "gone")
            yield request

    methods = dict.fromkeys(("Echo", "Delete"), grpc.unary_unary_rpc_method_handler(echo))
    handler = grpc.method_handlers_generic_handler(
        "Lab", methods | {"Chat": grpc.stream_stream_rpc_method_handler(chat)}
    )
    server, certificate = grpc.server(ThreadPoolExecutor(4), [handler]), CA.issue_cert("allowed.test", "denied.test")
    pair = (certificate.private_key_pem.bytes(), certificate.cert_chain_pems[0].bytes())
    server.add_secure_port("127.0.0.1:443", grpc.ssl_server_credentials([pair]))
    server.start()
    cleanup.callback(lambda: server.stop(0).wait())

    bench.start(**({"requests": ["POST /Lab/Echo", "POST /Lab/Chat"]} if bench.inspected else {}))
    assert bench.works(*PYTHON, GRPC, "allowed.test") == "3000000 3000000\none\ntwo\nNOT_FOUND gone\n"
    bench.is_refused("grpcio", *PYTHON, GRPC, "denied.test")
    assert len(calls) == 1
    if bench.inspected:
        _, output = bench.run(*PYTHON, GRPC, "allowed.test", "/Lab/Delete")
        assert "PERMISSION_DENIED" in output
        assert "egressgate refused allowed.test:443 (request_not_allowed)" in output
        assert b"" not in calls


def echoing(cleanup, port, **options):
    server = serve(
        lambda peer: [peer.send(each) for each in peer], sock=socket.create_server(("127.0.0.1", port)), **options
    )
    threading.Thread(target=server.serve_forever, daemon=True).start()
    cleanup.callback(server.shutdown)


def test_websockets(bench, cleanup):
    echoing(cleanup, 443, ssl=bench.tls)
    bench.start()
    assert bench.works(*PYTHON, WEBSOCKET, "wss://allowed.test") == "True\nTrue\n"
    bench.is_refused("websockets", *PYTHON, WEBSOCKET, "wss://denied.test")


def test_unencrypted_websockets_inside_connect_and_as_a_proxied_get(tunnelled, cleanup):
    as_a_get = """
import aiohttp, asyncio
async def main():
    async with aiohttp.ClientSession(trust_env=True) as session:
        async with session.ws_connect("http://allowed.test") as peer:
            await peer.send_str("hello")
            print(await peer.receive_str())
asyncio.run(main())
"""
    echoing(cleanup, 80)
    tunnelled.start(port=80)
    assert tunnelled.run(*PYTHON, as_a_get) == (0, "hello\n")
    assert tunnelled.run(*PYTHON, WEBSOCKET, "ws://allowed.test") == (0, "True\nTrue\n")
    assert [record["method"] for record in tunnelled.proxy.records()] == ["GET", "CONNECT", "GET"]
