"""Inspect's `SandboxEnvironment` on a lasting sandbox, one for each sample."""

import errno
import io
import os
from collections.abc import Buffer, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, Literal, Self, overload, override

import anyio
import msgspec
import yaml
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
from pydantic import BaseModel, BeforeValidator, ValidationError

from egressgate import AsyncSandbox, EgressError, Refusal, Sandbox, TooLarge
from egressgate.integrations.common import LIFETIME, followed_by, notes, tell_what_waits, warn_once
from egressgate.netpolicy.sandbox.workspace.mounts import ShareMode, split_mode
from egressgate.proxy.common.errors import SetupError

CONFIG_FILE = "egressgate.inspect.yaml"
_PATHS = ("workspace", "output", "policy", "state_dir", "admin_token_file")

type _OneOrMore[T] = Annotated[
    tuple[T, ...], BeforeValidator(lambda given: [given] if isinstance(given, str | int) else given)
]

_USER = "sandbox"
_CANNOT_RUN = 126
_IS_NOT_A_PROGRAM = 'case $0 in */*) [ -d "$0" ] || { [ -e "$0" ] && [ ! -x "$0" ]; } ;; *) false ;; esac'


class EgressgateConfig(BaseModel, frozen=True, extra="forbid"):
    """The keywords of `Sandbox`, whose own defaults hold for those left out, and `show_refusals`."""

    backend: Literal["docker", "process"] | None = None
    image: str | None = None
    agent: str | None = None
    principal: str | None = None
    only_hosts: _OneOrMore[str] | None = None
    taints: _OneOrMore[str] | None = None
    env: dict[str, str] | None = None
    workspace: Path | None = None
    writable_workspace: bool | None = None
    workspace_mode: Literal["ro", "rw", "review", "direct"] | None = None
    hide: _OneOrMore[str] | None = None
    harmless: _OneOrMore[str] | None = None
    mounts: _OneOrMore[str] | None = None
    publish: _OneOrMore[str | int] | None = None
    output: Path | None = None
    home: str | None = None
    host_tools: bool | None = None
    programs: _OneOrMore[str] | None = None
    timeout: float | str = LIFETIME
    cpus: float | None = None
    memory: int | str | None = None
    pids: int | None = None
    network: str | None = None
    runtime: str | None = None
    policy: Path | None = None
    state_dir: Path | None = None
    admin: str | None = None
    admin_token_file: Path | None = None
    show_refusals: bool = True
    """Whether a command's refusals are added to its standard error, for the model. The log has them either way."""

    def __hash__(self) -> int:
        """Inspect keeps configurations in sets, and the hash that pydantic makes fails on `env`."""
        return hash(self.model_dump_json(exclude={"env"}))

    @classmethod
    def of(cls, config: BaseModel | str | None) -> Self:
        """Return the settings for what a task gave as its sandbox's configuration."""
        if config is None:
            return cls()
        if isinstance(config, str):
            return cls._read(Path(config).absolute())
        if not isinstance(config, cls):
            raise SetupError(f"An egressgate sandbox takes an {cls.__name__} or a file, not {type(config).__name__}.")
        return config

    def sandbox(self) -> Sandbox:
        return Sandbox(**self.model_dump(exclude={"show_refusals"}, exclude_none=True))

    @classmethod
    def _read(cls, file: Path) -> Self:
        try:
            config = cls.model_validate(yaml.safe_load(file.read_bytes()) or {})._relative_to(file.parent)
        except ValidationError as error:
            problems = [": ".join([*map(str, problem["loc"][:1]), problem["msg"]]) for problem in error.errors()]
            known = ", ".join(cls.model_fields)
            raise SetupError(f"Cannot use {file}: {'; '.join(problems)}. The settings are {known}.") from None
        except (OSError, yaml.YAMLError) as error:
            raise SetupError(f"Cannot read the sandbox's settings from {file}: {error}") from None
        # The file is read for each sample, so one sample could otherwise choose the mounts of the next.
        for folder in config._writable_folders():
            if any(place.resolve().is_relative_to(folder.resolve()) for place in (file, *file.parents)):
                raise SetupError(f"A sandbox could change its own settings in {file}. Move that out of {folder}.")
        return config

    def _relative_to(self, folder: Path) -> Self:
        paths = {name: folder / path for name in _PATHS if (path := getattr(self, name))}
        mounts = [mount.partition(":") for mount in self.mounts or ()]
        return self.model_copy(
            update=paths | {"mounts": tuple(f"{folder / source}{colon}{rest}" for source, colon, rest in mounts)}
        )

    def _writable_folders(self) -> list[Path]:
        mounted = [Path(mount.partition(":")[0]) for mount in self.mounts or () if _is_writable(mount)]
        is_writable = self.workspace_mode != "ro" if self.workspace_mode else self.writable_workspace
        output = self.output and Path(split_mode(str(self.output), ShareMode.RW)[0])
        return [*filter(None, (self.workspace if is_writable else None, output)), *mounted]


def _is_writable(mount: str) -> bool:
    return split_mode(mount, ShareMode.READ_ONLY)[1] is not ShareMode.READ_ONLY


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
