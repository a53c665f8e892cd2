"""What proxy/addon/internals relies on in mitmproxy. After an upgrade, these say where to look."""

import ast
import inspect
import tomllib

import pytest
from h2.connection import H2Connection
from mitmproxy import hooks, version
from mitmproxy.addons.tlsconfig import TlsConfig
from mitmproxy.proxy import server
from mitmproxy.proxy.layers.http import HttpLayer
from mitmproxy.proxy.layers.http._http1 import Http1Client, Http1Server
from mitmproxy.proxy.layers.tls import TLSLayer

from egressgate.proxy.addon.enforcer import Enforcer
from tests.lab.process import ROOT

PUBLIC = {"addonmanager", "ctx", "exceptions", "http", "tcp", "tls"}


def test_the_pinned_version_is_the_one_under_test():
    assert (
        f"mitmproxy=={version.VERSION}"
        in tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    )


def test_every_hook_of_ours_is_one_that_mitmproxy_calls():
    assert {name for name in vars(Enforcer) if not name.startswith("_")} <= hooks.all_hooks.keys()


@pytest.mark.parametrize(
    ("base", "overridden"),
    [
        (
            server.ConnectionHandler,
            ["server_event", "hook_task", "handle_hook", "open_connection", "drain_writers", "log"],
        ),
        (Http1Server, ["read_headers", "read_body", "wait", "mark_done", "send"]),
        (Http1Client, ["read_headers"]),
        (HttpLayer, ["_handle_event", "get_connection", "make_stream", "event_to_child"]),
        (TLSLayer, ["send_close", "receive_close"]),
        (H2Connection, ["_receive_goaway_frame"]),
        (TlsConfig, ["configure", "request", "get_cert"]),
    ],
)
def test_the_methods_that_we_override_exist(base, overridden):
    assert [name for name in overridden if not callable(getattr(base, name, None))] == []


def test_mitmproxy_dials_in_one_method_only():
    methods = inspect.getmembers(server.ConnectionHandler, inspect.isfunction)
    assert [name for name, method in methods if "asyncio.open_connection" in inspect.getsource(method)] == [
        "open_connection"
    ]


def test_only_one_package_uses_mitmproxys_internals():
    for path in (ROOT / "proxy").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if (
                isinstance(node, ast.ImportFrom)
                and node.module.startswith("mitmproxy")
                and "internals" not in path.parts
            ):
                assert (node.module, {alias.name for alias in node.names} - PUBLIC) == ("mitmproxy", set()), path
