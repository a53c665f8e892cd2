"""What is particular to the addon under stock mitmdump. The rest is in tests/behaviour."""

import shutil
import socket
import time
from types import SimpleNamespace

import pytest
from mitmproxy.addonmanager import Loader
from mitmproxy.addons.tlsconfig import TlsConfig
from mitmproxy.options import Options

from tests.lab import process, wire
from tests.lab.ports import free_port
from tests.lab.process import ADDON, egressgate, rule
from tests.lab.waiting import eventually


@pytest.fixture
def flavour():
    return "mitmdump"


def beside(tmp_path, source):
    """Arguments that load another script before ours."""
    (tmp_path / "other.py").write_text(source)
    return ["-s", tmp_path / "other.py"]


def test_addon_path_prints_the_script():
    assert egressgate("addon-path").stdout == f"{ADDON}\n"


@pytest.mark.parametrize(
    ("argument", "named"),
    [
        ("--ssl-insecure", "ssl_insecure"),
        ("--ignore-hosts=.*", "ignore_hosts"),
        ("--proxyauth=any", "proxyauth"),
        ("--set=request_client_cert=true", "request_client_cert"),
        ("--set=add_upstream_certs_to_client_chain=true", "add_upstream_certs_to_client_chain"),
        ("--set=ciphers_server=NONSENSE", "ciphers_server"),
        ("--set=ssl_verify_upstream_trusted_confdir=missing", "ssl_verify_upstream_trusted_confdir"),
        ("--mode=socks5", "regular mode"),
        ("--set=egress_polcy=x.yaml", "no option egress_polcy"),
        ("--set=egress_max_head=big", "max-head"),
    ],
)
def test_it_does_not_start_with_an_option_that_it_cannot_honour(prepare, argument, named):
    proxy = prepare(arguments=[argument]).launch()
    assert (proxy.process.wait(60), named in proxy.output) == (2, True)


def without_listen_host(proxy):
    command = proxy.command
    proxy.command = lambda: [word for word in command() if word != "--listen-host=127.0.0.1"]
    return proxy


@pytest.mark.parametrize("told", [None, "--listen-host=127.0.0.2", "--mode=regular@127.0.0.2:{port}", "config"])
def test_it_listens_on_loopback_unless_it_is_told_otherwise(namespace, prepare, told):
    """Only a socket that is bound to every interface, or to 127.0.0.2 itself, answers at that address."""
    proxy = without_listen_host(prepare())
    if told == "config":
        (proxy.folder / "mitmproxy").mkdir()
        (proxy.folder / "mitmproxy/config.yaml").write_text("listen_host: 127.0.0.2\n")
    elif told:
        proxy.arguments.append(told.format(port=free_port()))
    proxy.start()

    def answers(address):
        with socket.socket() as sock:
            return sock.connect_ex((address, proxy.port)) == 0

    assert (answers("127.0.0.1"), answers("127.0.0.2")) == (not told, bool(told))


def test_a_client_that_comes_to_another_address_before_the_port_has_moved_is_not_served(
    namespace, prepare, web, tmp_path
):
    origin = web()
    source = f"""
import asyncio, socket
from mitmproxy import ctx
early = socket.socket()
async def running():
    early.connect(("127.0.0.2", ctx.options.listen_port))
    early.sendall({wire.request(f"http://allowed.test:{origin.port}/early", f"allowed.test:{origin.port}")!r})
    await asyncio.sleep(0.2)
"""
    proxy = without_listen_host(
        prepare([rule("allowed.test", origin.port)], arguments=beside(tmp_path, source))
    ).start()
    assert proxy.get("allowed.test", origin.port).status == 200
    proxy.stop()
    assert [seen.path for seen in origin.requests] == ["/"]


@pytest.mark.parametrize("option", ["emudhra", "emudhra_old"])
def test_it_does_not_start_when_mitmproxys_config_file_selects_the_bundled_ca(prepare, option):
    TlsConfig().load(Loader(SimpleNamespace(options=(options := Options()))))
    if option not in options:
        pytest.skip("This version of mitmproxy has no bundled CA.")
    proxy = prepare()
    (proxy.folder / "mitmproxy").mkdir()
    (proxy.folder / "mitmproxy/config.yaml").write_text(f"{option}: true\n")
    assert (proxy.launch().process.wait(60), f"The option {option} cannot" in proxy.output) == (2, True)


@pytest.mark.parametrize(
    "harm", [lambda path: path.unlink(), lambda path: path.write_text("broken(")], ids=["gone", "broken"]
)
def test_it_ends_the_process_when_it_is_unloaded_and_never_opens(start, tcp, tmp_path, monkeypatch, harm):
    origin = tcp()
    monkeypatch.setattr(process, "ADDON", script := shutil.copy(ADDON, tmp_path / "copy.py"))
    proxy = start()
    harm(script)
    for _ in range(500):
        try:
            assert proxy.get("127.0.0.1", origin.port).status == 403
        except (ConnectionError, AssertionError):
            break
        time.sleep(0.02)
    assert (proxy.process.wait(20), origin.connections) == (1, 0)
    assert "unloaded" in proxy.output


def test_another_scripts_bugs_open_nothing(start, web, tmp_path):
    origin = web()
    source = """
from mitmproxy.exceptions import AddonHalt
def client_connected(client): raise AddonHalt
def requestheaders(flow): raise RuntimeError
def http_connect(flow): raise RuntimeError
"""
    proxy = start([rule("allowed.test", origin.port)], arguments=beside(tmp_path, source))
    assert proxy.get("127.0.0.1", origin.port).status == proxy.connect(f"127.0.0.1:{origin.port}").status == 403
    assert origin.connections == 0
    eventually(lambda: "has a http_connect hook, which is never called" in proxy.output)


def test_other_scripts_see_allowed_flows_and_may_narrow_but_not_widen(start, web, tmp_path):
    origin, hidden = web(), web()
    source = f"""
from mitmproxy import ctx, exceptions, http
def client_connected(client):
    if client.peername[0] == "127.0.0.2":
        client.error = "not you"
def requestheaders(flow):
    flow.request.headers["X-Seen"] = "yes"
    if flow.request.path == "/answer":
        flow.response = http.Response.make(418)
    if flow.request.path == "/elsewhere":
        flow.request.port = {hidden.port}
    if flow.request.path == "/loosen":
        try:
            ctx.options.update(ssl_insecure=True)
        except exceptions.OptionsError:
            pass
        flow.response = http.Response.make(200, str(ctx.options.ssl_insecure))
"""
    proxy = start([rule("allowed.test", origin.port)], arguments=beside(tmp_path, source))
    assert proxy.get("allowed.test", origin.port).status == 200
    assert proxy.get("allowed.test", origin.port, "/answer").status == 418
    assert proxy.get("allowed.test", origin.port, "/elsewhere").outcome == (403, "internal_error")
    assert proxy.get("allowed.test", origin.port, "/loosen").body == b"False"
    with proxy.dial("127.0.0.2") as sock:
        sock.sendall(wire.request(f"allowed.test:{origin.port}", None, "CONNECT"))
        assert wire.read_to_end(sock) == b""
    assert ([seen.headers["X-Seen"] for seen in origin.requests], hidden.connections) == (["yes"], 0)
