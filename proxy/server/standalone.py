"""The addon alone, under stock mitmproxy: the same server as `serve`, on mitmproxy's port and with its CA.

Once this is loaded the process either enforces the policy or ends.
"""

import asyncio
import logging
import os
import signal
import socket
import sys
from collections.abc import Iterator
from typing import NoReturn

from mitmproxy import addonmanager, ctx, exceptions

from egressgate.proxy.addon.internals import stock
from egressgate.proxy.common.errors import EgressError, SetupError
from egressgate.proxy.common.output import flush_output, never_blocking
from egressgate.proxy.server.server import Server
from egressgate.proxy.server.settings import SPECS, Endpoint, Settings, variable
from egressgate.proxy.telemetry.drops import Dropped

logger = logging.getLogger(__name__)

_OURS = [name for name in SPECS if name != "listen"]
# Each of these either undoes a protection, or is a control of the user's that would silently not apply.
_UNHONOURED = {
    "ssl_insecure": "origins' certificates must be checked",
    "emudhra": "only the deployment's own CA may sign",
    "emudhra_old": "only the deployment's own CA may sign",
    "ignore_hosts": "the policy's `inspect` says what is read",
    "allow_hosts": "the policy's `inspect` says what is read",
    "tcp_hosts": "the policy's `protocol` says what a tunnel carries",
    "proxyauth": "mitmproxy does not see CONNECT, so it could not ask for the password",
    "connect_addr": "egressgate dials, not mitmproxy",
    "body_size_limit": "bodies stream",
    "modify_body": "bodies stream",
    "block_list": "it does not see tunnels; use `deny_explicit`",
    "map_remote": "a request goes where it was judged to go",
    "client_replay": "replayed requests would not pass the gate",
}
_UNCALLED_HOOKS = ("http_connect", "next_layer", "server_connect")


class Standalone:
    name = "egressgate"

    def __init__(self) -> None:
        self._server: Server | None = None
        self._started = asyncio.Event()
        stock.take_over_clients(self._serve)

    def load(self, loader: addonmanager.Loader) -> None:
        for name in _OURS:
            spec = SPECS[name]
            loader.add_option(f"egress_{name}", str, os.environ.get(variable(name)) or spec.default or "", spec.help)

    def configure(self, updated: set[str]) -> None:
        problems = list(_conflicts())
        if self._server is None:
            if problems:
                _die("\n".join(problems))
        elif problems or any(name.startswith("egress_") for name in updated):
            raise exceptions.OptionsError("\n".join(problems) or "Restart to change an egress_ option.")

    def running(self) -> None:
        try:
            self._start()
        except EgressError as error:
            _die(str(error))
        except Exception as error:
            _die(f"could not start: {error!r}")

    def done(self) -> None:
        if not ctx.master.should_exit.is_set():
            if self._server:
                self._server.finish()
            _die("the addon was unloaded or its file changed, so mitmproxy stops. Start it again.", status=1)

    def _start(self) -> None:
        settings = Settings.read({name: getattr(ctx.options, f"egress_{name}") for name in _OURS})
        if settings.ca_key_file:
            raise SetupError(
                "egress_ca_key_file cannot be used: mitmproxy signs with the CA in its confdir. Remove it."
            )
        server = Server(settings, ctx.master)
        stock.print_to(never_blocking(1, server.gate.metrics.drops.counter(Dropped.LOG_LINE)))
        if settings.origin_ca:
            ctx.options.ssl_verify_upstream_trusted_ca = str(server.state.origin_roots)
        if "flow_detail" in ctx.options and not stock.was_set("flow_detail"):
            ctx.options.flow_detail = 0  # mitmdump would print every URL, with its query.
        server.start([Endpoint(*address) for address in stock.listening()])
        for script in stock.scripts():
            for hook in _UNCALLED_HOOKS:
                if hasattr(script, hook):
                    logger.warning("%s has a %s hook, which is never called.", getattr(script, "name", script), hook)
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, self._terminate, server, settings.drain_timeout)
        ctx.master.addons.add(_Closer(server))
        self._server = server
        self._started.set()

    async def _serve(self, sock: socket.socket, peer: str, received: bytes, id: str) -> None:
        await self._started.wait()
        assert self._server
        if self._server.gate.connections.draining:
            sock.close()
        else:
            await self._server.acceptor.serve(sock, peer, received, id)

    def _terminate(self, server: Server, timeout: float) -> None:
        if server.gate.connections.leaving:
            ctx.master.shutdown()
        else:
            self._draining = asyncio.create_task(server.drain(timeout))
            self._draining.add_done_callback(lambda _: ctx.master.shutdown())


class _Closer:
    """A script's `done` may not be a coroutine, because unloading calls it too. This addon is not a script."""

    def __init__(self, server: Server) -> None:
        self._server = server

    async def done(self) -> None:
        await self._server.close()
        flush_output()


def _conflicts() -> Iterator[str]:
    for option, why in _UNHONOURED.items():
        if getattr(ctx.options, option, None):
            yield f"The option {option} cannot be used with egressgate: {why}. Remove it, from config.yaml too."
    if not ctx.options.server or any(mode.partition("@")[0] != "regular" for mode in ctx.options.mode):
        yield "Only mitmproxy's regular mode can be used with egressgate. Remove --mode and --no-server."
    for option in ctx.options.deferred:
        if option.startswith("egress_"):
            yield f"There is no option {option}. `mitmdump -s ADDON --options` lists them."


def _die(message: str, status: int = 2) -> NoReturn:
    """End the process here and now. An exception would be logged by mitmproxy, which would then carry on."""
    try:
        print(f"egressgate: {message}", file=sys.stderr, flush=True)
        flush_output()
    finally:
        os._exit(status)
