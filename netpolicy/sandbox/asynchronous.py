"""A sandbox that lasts, for asyncio.

Each call has a thread of its own. In the loop's small pool, a few long commands would hold up all the others.
"""

import asyncio
import threading
from collections.abc import Callable, Generator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, BinaryIO, Self

from egressgate.netpolicy.sandbox.command import Input, RunningCommand, SandboxResult
from egressgate.netpolicy.sandbox.refusals import Refusal
from egressgate.netpolicy.sandbox.running import RunningSandbox
from egressgate.netpolicy.sandbox.settings import StrPath
from egressgate.netpolicy.sandbox.transfer import MAX_COPY, MAX_READ
from egressgate.netpolicy.sandbox.turns import in_a_thread

if TYPE_CHECKING:
    from egressgate.netpolicy.sandbox.changes import Changes


class AsyncSandbox:
    """A `RunningSandbox` whose methods are awaited. Cancelling `exec` kills its command."""

    def __init__(self, sandbox: RunningSandbox) -> None:
        self.name, self.agent, self.workdir, self.ports = sandbox.name, sandbox.agent, sandbox.workdir, sandbox.ports
        self._sandbox = sandbox

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.stop()

    @property
    def running(self) -> bool:
        return self._sandbox.running

    @property
    def warnings(self) -> list[str]:
        return self._sandbox.warnings

    async def exec(
        self,
        command: Sequence[str],
        *,
        stdin: Input = b"",
        cwd: StrPath | None = None,
        env: Mapping[str, str] | None = None,
        timeout: float | str | None = None,
        stdout: BinaryIO | None = None,
        stderr: BinaryIO | None = None,
    ) -> SandboxResult:
        spawn = partial(
            self._sandbox.spawn, command, stdin=stdin, cwd=cwd, env=env, timeout=timeout, stdout=stdout, stderr=stderr
        )
        running = await _in_thread(spawn, if_unwanted=_abandon)
        try:
            return await _in_thread(running.wait)
        except asyncio.CancelledError:
            running.kill()
            raise

    async def read_file(self, path: StrPath, limit: int | str = MAX_READ) -> bytes:
        return await _in_thread(partial(self._sandbox.read_file, path, limit))

    async def write_file(self, path: StrPath, data: Input) -> None:
        await _in_thread(partial(self._sandbox.write_file, path, data))

    async def copy_in(self, source: StrPath, path: StrPath) -> None:
        await _in_thread(partial(self._sandbox.copy_in, source, path))

    async def copy_out(self, path: StrPath, target: StrPath, limit: int | str = MAX_COPY) -> list[str]:
        return await _in_thread(partial(self._sandbox.copy_out, path, target, limit))

    async def refusals(self) -> list[Refusal]:
        return await _in_thread(self._sandbox.refusals)

    async def changes(self) -> "Changes | None":
        return await _in_thread(self._sandbox.changes)

    async def stop(self) -> None:
        await _in_thread(self._sandbox.stop)


class Starting:
    """What `Sandbox.start_async` returns. `await` it, or use it in `async with`, which also stops the sandbox."""

    def __init__(self, start: Callable[[], RunningSandbox]) -> None:
        self._start = start

    def __await__(self) -> Generator[Any, None, AsyncSandbox]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> AsyncSandbox:
        self._sandbox = AsyncSandbox(await _in_thread(self._start, if_unwanted=RunningSandbox.stop))
        return self._sandbox

    async def __aexit__(self, *_: object) -> None:
        await self._sandbox.stop()


async def _in_thread[T](call: Callable[[], T], if_unwanted: Callable[[T], object] = lambda _: None) -> T:
    """Await a blocking call. If the caller is cancelled, the call goes on, and `if_unwanted` gets its result."""
    future = in_a_thread(call, daemon=True)

    def discard() -> None:
        if future.exception() is None:
            if_unwanted(future.result())

    try:
        return await asyncio.wrap_future(future)
    except asyncio.CancelledError:
        threading.Thread(target=discard, daemon=True).start()
        raise


def _abandon(command: RunningCommand) -> None:
    command.kill()
    command.wait()
