"""Inspect's `SandboxEnvironment` on a lasting sandbox, one for each sample."""

import errno
import io
import os
from collections.abc import Buffer, Iterator
from contextlib import contextmanager
from typing import Any, Literal, overload, override

import anyio
import msgspec
from inspect_ai.log import transcript
from inspect_ai.util import (
    ExecResult,
    OutputLimitExceededError,
    SandboxEnvironment,
    SandboxEnvironmentConfigType,
    SandboxEnvironmentLimits,
    SandboxTimeoutError,
    SandboxUnavailableError,
    SandboxUserUnsupportedError,
    sandboxenv,
)

from egressgate import AsyncSandbox, EgressError, Refusal, TooLarge
from egressgate.integrations.common import followed_by, notes, tell_what_waits, warn_once
from egressgate.integrations.inspect_ai.config import CONFIG_FILE, EgressgateConfig

_USER = "sandbox"
_CANNOT_RUN = 126
_IS_NOT_A_PROGRAM = 'case $0 in */*) [ -d "$0" ] || { [ -e "$0" ] && [ ! -x "$0" ]; } ;; *) false ;; esac'


@sandboxenv(name="egressgate")
class EgressgateEnvironment(SandboxEnvironment):
    def __init__(self, box: AsyncSandbox, *, show_refusals: bool = True) -> None:
        super().__init__()
        self.box = box
        self._show_refusals = show_refusals

    @override
    @classmethod
    def config_files(cls) -> list[str]:
        return [CONFIG_FILE]

    @override
    @classmethod
    def config_deserialize(cls, config: dict[str, Any]) -> EgressgateConfig:
        return EgressgateConfig.model_validate(config)

    @override
    @classmethod
    def default_concurrency(cls) -> int:
        """Run as many at once as Inspect's Docker provider does."""
        return 2 * (os.cpu_count() or 1)

    @override
    @classmethod
    async def task_init(cls, task_name: str, config: SandboxEnvironmentConfigType | None) -> None:
        """Report a bad file once, and not for every sample."""
        EgressgateConfig.of(config)

    @override
    @classmethod
    async def sample_init(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        settings = EgressgateConfig.of(config)
        box = await settings.sandbox().start_async()
        warn_once(*box.warnings)
        return {"default": cls(box, show_refusals=settings.show_refusals)}

    @override
    @classmethod
    async def sample_cleanup(
        cls,
        task_name: str,
        config: SandboxEnvironmentConfigType | None,
        environments: dict[str, SandboxEnvironment],
        interrupted: bool,
    ) -> None:
        with anyio.CancelScope(shield=True):
            for environment in environments.values():
                box = environment.as_type(cls).box
                await box.stop()
                warn_once(*box.warnings)
                tell_what_waits(await box.changes())

    @override
    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> ExecResult[str]:
        await self._require_own(user)
        out, err = (_Head(SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE) for _ in range(2))
        with self._reporting_its_end():
            result = await self.box.exec(
                cmd, stdin=input or b"", cwd=cwd, env=env, timeout=timeout, stdout=out, stderr=err
            )
        warn_once(result.warning)
        if result.refused:
            record = {"agent": self.box.agent, "refused": msgspec.json.decode(msgspec.json.encode(result.refused))}
            transcript().info(record, source="egressgate")
        stdout, stderr = out.text(), followed_by(err.text(), notes(result, refusals=self._show_refusals))
        if result.timed_out:
            raise SandboxTimeoutError("The command timed out.", stdout + stderr, reason="command")
        if out.overflowed or err.overflowed:
            raise OutputLimitExceededError(SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE_STR, stdout + stderr)
        if result.exit_code == _CANNOT_RUN and await self._is_not_a_program(cmd[0], cwd):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), cmd[0])
        return ExecResult(result.exit_code == 0, result.exit_code, stdout, stderr)

    @override
    async def write_file(self, file: str, contents: str | bytes, *, user: str | None = None) -> None:
        await self._require_own(user)
        with self._reporting_its_end():
            await self.box.write_file(file, contents)

    @overload
    async def read_file(self, file: str, text: Literal[True] = True, *, user: str | None = None) -> str: ...

    @overload
    async def read_file(self, file: str, text: Literal[False], *, user: str | None = None) -> bytes: ...

    @override
    async def read_file(self, file: str, text: bool = True, *, user: str | None = None) -> str | bytes:
        await self._require_own(user)
        try:
            with self._reporting_its_end():
                data = await self.box.read_file(file, limit=SandboxEnvironmentLimits.MAX_READ_FILE_SIZE)
        except TooLarge:
            raise OutputLimitExceededError(SandboxEnvironmentLimits.MAX_READ_FILE_SIZE_STR, None) from None
        return data.decode() if text else data

    @override
    def default_polling_interval(self) -> float:
        return 0.2

    async def refusals(self) -> list[Refusal]:
        """Return all that this sample has been refused, in the background too. This is for scorers."""
        return await self.box.refusals()

    async def _require_own(self, user: str | None) -> None:
        if user in (None, _USER) or (user.isdecimal() and user == (await self.exec(["id", "-u"])).stdout.strip()):
            return
        raise SandboxUserUnsupportedError(f"An egressgate sandbox has one user, {_USER!r}, and cannot be {user!r}.")

    async def _is_not_a_program(self, name: str, cwd: str | None) -> bool:
        """Tell a command that could not be run from one that ran and exited with 126, as a shell may."""
        with self._reporting_its_end():
            return (await self.box.exec(["sh", "-c", _IS_NOT_A_PROGRAM, name], cwd=cwd)).exit_code == 0

    @contextmanager
    def _reporting_its_end(self) -> Iterator[None]:
        try:
            yield
        except EgressError as error:
            if self.box.running:
                raise
            raise SandboxUnavailableError(str(error)) from error


class _Head(io.BytesIO):
    """The start of a stream. Inspect's limit can be set above the 10 MiB that a `SandboxResult` keeps."""

    def __init__(self, limit: int) -> None:
        super().__init__()
        self._limit = limit
        self.overflowed = False

    @override
    def write(self, data: Buffer, /) -> int:
        view = memoryview(data)
        if super().write(view[: self._limit - self.tell()]) < len(view):
            self.overflowed = True
        return len(view)

    def text(self) -> str:
        return self.getvalue().decode(errors="replace")
