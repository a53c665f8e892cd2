"""Taking stock mitmproxy's clients off its hands.

Hooks cannot enforce anything there: they are skipped when an earlier script raises, and vanish when a
script is reloaded. So each accepted socket goes to our own listener before any layer has seen a byte of it.
"""

import asyncio
import logging
import socket
from collections.abc import Awaitable, Callable
from typing import TextIO

from mitmproxy import ctx, optmanager
from mitmproxy.addons.termlog import TermLogHandler
from mitmproxy.proxy import mode_servers, server_hooks
from mitmproxy.proxy.mode_specs import ProxyMode

from egressgate.proxy.common.errors import SetupError

LOOPBACK = "127.0.0.1"

type Serve = Callable[[socket.socket, str, bytes, str], Awaitable[None]]


def take_over_clients(serve: Serve) -> None:
    """From now until the process ends, mitmproxy serves no client itself."""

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
