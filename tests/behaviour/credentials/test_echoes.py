"""Real clients of streams under a credential: they are not kept waiting, and do not get the secret."""

import secrets
import socket
import ssl
import threading
from concurrent.futures import ThreadPoolExecutor
from queue import Queue

import anthropic
import grpc
import openai
import pytest
from websockets.sync.client import connect
from websockets.sync.server import serve

from tests.lab import wire
from tests.lab.apis import Models
from tests.lab.origins import CA, server_context
from tests.lab.ports import free_port
from tests.lab.process import rule
from tests.lab.waiting import PATIENCE

HOST = "allowed.test"
SECRET = f"{secrets.token_hex(16)}/+="
MASKED = "Bearer " + "REDACTED".ljust(len(SECRET), "*")


@pytest.fixture
def proxy_for(prepare):
    def start(port, **more):
        proxy = prepare([rule(HOST, port, credential={"secret": "key"}, **more)])
        (proxy.folder / "secrets.yaml").write_text("secrets: {key: {env: KEY}}")
        proxy.environment["KEY"], proxy.settings["secrets"] = SECRET, proxy.folder / "secrets.yaml"
        return proxy.start()

    return start


@pytest.mark.parametrize("compression", list(grpc.Compression), ids=lambda each: each.name)
def test_grpcio(proxy_for, cleanup, compression):
    def chat(requests, context):
        login = dict(context.invocation_metadata())["authorization"].encode()
        for request in requests:
            yield request.replace(b"LOGIN", login)

    handler = grpc.method_handlers_generic_handler("Lab", {"Chat": grpc.stream_stream_rpc_method_handler(chat)})
    server, certificate = grpc.server(ThreadPoolExecutor(2), [handler], compression=compression), CA.issue_cert(HOST)
    pair, port = (certificate.private_key_pem.bytes(), certificate.cert_chain_pems[0].bytes()), free_port()
    server.add_secure_port(f"127.0.0.1:{port}", grpc.ssl_server_credentials([pair]))
    server.start()
    cleanup.callback(lambda: server.stop(0).wait())

    proxy = proxy_for(port, scan="secrets")
    trust, options = grpc.ssl_channel_credentials(proxy.ca.read_bytes()), [("grpc.http_proxy", proxy.url)]
    channel, said = cleanup.enter_context(grpc.secure_channel(f"{HOST}:{port}", trust, options, compression)), Queue()
    cleanup.callback(said.put, None)
    replies = channel.stream_stream("/Lab/Chat")(iter(said.get, None), timeout=PATIENCE)
    for text in (f"ends in {SECRET[0]}", f"ends in {SECRET[:-1]}", "ends in ghp_", "", "ab" * 10**6, "LOGIN " * 50):
        said.put(text.encode())
        assert next(replies).decode() == text.replace("LOGIN", MASKED)


def test_websockets(proxy_for, cleanup):
    def talk(peer):
        login = peer.request.headers["Authorization"]
        for message in peer:
            peer.send(list(login) if message == "fragments" else message.replace("LOGIN", login))
            if message == "LOGIN":
                peer.close(reason=login)

    port = free_port()
    server = serve(talk, sock=socket.create_server(("127.0.0.1", port)), ssl=server_context(HOST))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    cleanup.callback(server.shutdown)

    proxy = proxy_for(port)
    trust = ssl.create_default_context(cafile=proxy.ca)
    with connect(f"wss://{HOST}:{port}", proxy=proxy.url, ssl=trust) as peer:  # Both ends would like to compress.
        peer.send("fragments")
        assert peer.recv(PATIENCE) == MASKED
        for text in (f"ends in {SECRET[:-1]}", "", "LOGIN" * 20000, "LOGIN"):
            peer.send(text)
            assert peer.recv(PATIENCE) == text.replace("LOGIN", MASKED)
        assert (list(peer), peer.close_reason) == ([], MASKED)


@pytest.mark.parametrize("sdk", [anthropic, openai], ids=["anthropic", "openai"])
def test_a_models_first_words_arrive_while_it_is_still_thinking(proxy_for, web, sdk):
    origin = web(handler=Models, tls=server_context(HOST))
    proxy = proxy_for(origin.port)
    trust = ssl.create_default_context(cafile=proxy.ca)
    http = sdk.DefaultHttpxClient(proxy=proxy.url, verify=trust, trust_env=False)
    settings = {"base_url": f"https://{HOST}:{origin.port}", "api_key": "none", "timeout": PATIENCE, "max_retries": 0}
    with (anthropic.Anthropic if sdk is anthropic else openai.OpenAI)(http_client=http, **settings) as client:
        create = client.messages.create if sdk is anthropic else client.chat.completions.create
        events = create(model="small", max_tokens=9, stream=True, messages=[{"role": "user", "content": "wait"}])
        assert any('"hel"' in event.model_dump_json() for event in events)
        origin.release.set()
        assert any('"lo"' in event.model_dump_json() for event in events)


def test_the_end_of_a_stream_without_lines_arrives_after_a_pause(proxy_for, tcp):
    def talk(sock):
        wire.read_head(sock)
        sock.sendall(b"HTTP/1.1 200 OK\r\n\r\n" + SECRET[:-1].encode())
        sock.recv(1)

    origin = tcp(talk, tls=server_context(HOST))
    with proxy_for(origin.port).tls(HOST, origin.port, inspected=True) as sock:
        assert wire.ask(sock, wire.request("/", HOST)).status == 200
        assert wire.read_exactly(sock, len(SECRET) - 1).decode() == SECRET[:-1]
