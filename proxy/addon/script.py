"""Running under stock mitmproxy: the script's options and hooks, which pass each accepted socket to our listener.

Once this is loaded the process either enforces the policy or ends.
"""

import asyncio
import logging
import os
import socket
import sys
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterator, Mapping
from typing import NoReturn, TextIO

from mitmproxy import addonmanager, ctx, exceptions, optmanager
from mitmproxy.addons.termlog import TermLogHandler
from mitmproxy.master import Master as Master
from mitmproxy.proxy import mode_servers, server_hooks
from mitmproxy.proxy.mode_specs import ProxyMode

from egressgate.proxy.addon.hooks import scripts_of
from egressgate.proxy.common.errors import EgressError, SetupError
from egressgate.proxy.common.output import flush_output

LOOPBACK = "127.0.0.1"

type Serve = Callable[[socket.socket, str, bytes, str], Awaitable[None]]

logger = logging.getLogger(__name__)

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
    "request_client_cert": "Python's TLS cannot ask for a certificate without verifying it",
    "add_upstream_certs_to_client_chain": "the client's handshake comes before the origin's",
}
_UNCALLED_HOOKS = (
    *("http_connect", "next_layer", "server_connect", "tcp_message", "websocket_message"),
    *("tls_start_client", "tls_start_server"),
)


def take_over_clients(serve: Serve) -> None:
    """From now until the process ends, mitmproxy serves no client itself.

    Hooks cannot enforce anything there: they are skipped when an earlier script raises, and vanish when a script is
    reloaded. So each accepted socket goes to our own listener before any layer has seen a byte of it.
    """

    async def handle_client(handler: mode_servers.ProxyConnectionHandler) -> None:
        client, io = handler.client, handler.transports[handler.client]
        reader, writer = io.reader, io.writer
        assert writer
        try:
            await handler.handle_hook(server_hooks.ClientConnectedHook(client))  # Addons may still turn it away.
            if client.error or writer.is_closing() or not isinstance(writer, asyncio.StreamWriter):
                return
            if _is_unasked(client.sockname[0]):  # It came before `move_to_loopback` had closed the wider port.
                return
            sock, received = writer.get_extra_info("socket").dup(), bytes(reader._buffer)  # type: ignore[union-attr]
            writer.transport.abort()
            await serve(sock, client.peername[0], received, client.id)
        finally:
            writer.close()
            await handler.handle_hook(server_hooks.ClientDisconnectedHook(client))

    mode_servers.ProxyConnectionHandler.handle_client = handle_client  # type: ignore[method-assign,assignment]


def listening() -> list[tuple[str, int]]:
    return [address[:2] for address in ctx.master.addons.get("proxyserver").listen_addrs()]


async def move_to_loopback() -> None:
    """Open the port again if it is wider than the options say. mitmproxy begins to open it before it loads scripts."""
    if any(_is_unasked(host) for host, _ in listening()):
        servers = ctx.master.addons.get("proxyserver").servers
        await servers.update([])
        if not await servers.update(_modes()):
            raise SetupError(f"Cannot listen on {LOOPBACK}. Give another --listen-port.")


def _is_unasked(host: str) -> bool:
    return host != LOOPBACK and all(mode.listen_host(ctx.options.listen_host) == LOOPBACK for mode in _modes())


def _modes() -> list[ProxyMode]:
    return [ProxyMode.parse(mode) for mode in ctx.options.mode]


def print_to(stream: TextIO) -> None:
    """Send mitmdump's log and its list of flows to `stream`, in place of standard output."""
    for handler in logging.getLogger().handlers:
        if isinstance(handler, TermLogHandler):
            handler.file = stream
    if dumper := ctx.master.addons.get("dumper"):
        dumper.outfp = stream


def was_set(option: str) -> bool:
    """Whether the user gave this option, even if at its default value."""
    return ctx.options._options[option].value is not optmanager.unset


class Script(ABC):
    name = "egressgate"

    def __init__(self, options: Mapping[str, tuple[str, str]]) -> None:
        """`options` has the default and the help of each, which mitmproxy gets with `egress_` before its name."""
        self._options = options
        self._is_running = False

    @abstractmethod
    def start(self, master: Master, given: Mapping[str, str]) -> Callable[[], Awaitable[None]]:
        """Start to serve, and return what closes everything when mitmproxy stops."""

    @abstractmethod
    def abandon(self) -> None:
        """Complete the record at once, since the process is about to end."""

    def adapt(self, output: TextIO) -> None:
        """Set mitmproxy up to work beside us."""
        print_to(output)
        if "flow_detail" in ctx.options and not was_set("flow_detail"):
            ctx.options.flow_detail = 0  # mitmdump would print every URL, with its query.
        for script in scripts_of(ctx.master):
            for hook in _UNCALLED_HOOKS:
                if hasattr(script, hook):
                    logger.warning("%s has a %s hook, which is never called.", getattr(script, "name", script), hook)

    # mitmproxy calls these.

    def load(self, loader: addonmanager.Loader) -> None:
        for name, (default, help) in self._options.items():
            loader.add_option(f"egress_{name}", str, default, help)
        if not was_set("listen_host"):  # mitmproxy's default would lend the rules' secrets to the whole network.
            ctx.options.listen_host = LOOPBACK

    def configure(self, updated: set[str]) -> None:
        problems = list(_conflicts())
        if not self._is_running:
            if problems:
                _die("\n".join(problems))
        elif problems or any(name.startswith("egress_") for name in updated):
            raise exceptions.OptionsError("\n".join(problems) or "Restart to change an egress_ option.")

    def running(self) -> None:
        self._starting = asyncio.Task(self._start(), loop=asyncio.get_running_loop(), eager_start=True)

    def done(self) -> None:
        if not ctx.master.should_exit.is_set():
            self.abandon()
            _die("the addon was unloaded or its file changed, so mitmproxy stops. Start it again.", status=1)

    async def _start(self) -> None:
        try:
            await move_to_loopback()
            close = self.start(ctx.master, {name: getattr(ctx.options, f"egress_{name}") for name in self._options})
            ctx.master.addons.add(_Closer(close))
            self._is_running = True
        except EgressError as error:
            _die(str(error))
        except Exception as error:
            _die(f"could not start: {error!r}")


class _Closer:
    """A script's `done` may not be a coroutine, because unloading calls it too. This addon is not a script."""

    def __init__(self, close: Callable[[], Awaitable[None]]) -> None:
        self._close = close

    async def done(self) -> None:
        await self._close()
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
