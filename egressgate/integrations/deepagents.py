"""A sandbox back end for deepagents, and the provider through which its command line, `dcode`, starts one."""

import errno
import re
from collections.abc import Callable, Iterable
from functools import wraps
from pathlib import PurePosixPath
from typing import TYPE_CHECKING, Any, Self, cast, override

from egressgate import AsyncSandbox, EgressError, RunningSandbox, Sandbox, SandboxResult
from egressgate.integrations.common import LIFETIME, followed_by, needs_extra, notes, tell_what_waits, warn_once
from egressgate.proxy.common.errors import SetupError

with needs_extra("deepagents"):
    from deepagents.backends.protocol import (
        FILE_NOT_FOUND,
        INVALID_PATH,
        IS_DIRECTORY,
        PERMISSION_DENIED,
        ExecuteResponse,
        FileDownloadResponse,
        FileUploadResponse,
    )
    from deepagents.backends.sandbox import BaseSandbox

if TYPE_CHECKING:
    from deepagents_code.integrations.sandbox_provider import SandboxProviderMetadata

__all__ = ["EgressgateProvider", "EgressgateSandbox"]

COMMAND_TIMEOUT = 120
"""The seconds that a command may take if the model names no limit, as in deepagents' own local shell."""
# Models write for bash, though an image may lack it. One stream keeps errors in order with the output.
_SHELL = ["sh", "-c", 'command -v bash >/dev/null && exec bash -c "$1" 2>&1; exec sh -c "$1" 2>&1', "sh"]
_TIMED_OUT = "egressgate: the command was killed at its time limit. If it needs longer, give it a `timeout`."
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")
_UNUSABLE = ExecuteResponse("egressgate: a command must be valid Unicode, with no NUL character.", exit_code=1)
_NO_IDS = "An egressgate sandbox belongs to one process of dcode. Set `supports_sandbox_id = false`."
_FILE_ERRORS: dict[int, str] = {
    errno.ENOENT: FILE_NOT_FOUND,
    errno.EISDIR: IS_DIRECTORY,
    **dict.fromkeys((errno.EACCES, errno.EPERM, errno.EROFS), PERMISSION_DENIED),
    **dict.fromkeys((errno.ENOTDIR, errno.EEXIST, errno.ELOOP, errno.ENAMETOOLONG), INVALID_PATH),
}


class _PlainSandbox(BaseSandbox):
    """A back end that returns a command's output and nothing more."""

    def __init__(self, box: RunningSandbox, *, command_timeout: int = COMMAND_TIMEOUT) -> None:
        self.box = box
        self.command_timeout = command_timeout

    @property
    @override
    def id(self) -> str:
        return self.box.name

    @override
    def execute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        """Run a shell command. As elsewhere in deepagents, a `timeout` of 0 means none."""
        if _NOT_TEXT.search(command):
            return _UNUSABLE
        return self._response(self.box.exec([*_SHELL, command], timeout=self._seconds(timeout)))

    @override
    async def aexecute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        """Run a shell command, which is killed if the agent is cancelled."""
        if _NOT_TEXT.search(command):
            return _UNUSABLE
        return self._response(await AsyncSandbox(self.box).exec([*_SHELL, command], timeout=self._seconds(timeout)))

    @override
    def upload_files(self, files: Iterable[tuple[str, bytes]]) -> list[FileUploadResponse]:
        return [self._upload(path, content) for path, content in files]

    @override
    def download_files(self, paths: Iterable[str]) -> list[FileDownloadResponse]:
        return [self._download(path) for path in paths]

    def _upload(self, path: str, content: bytes) -> FileUploadResponse:
        if not _is_valid(path):
            return FileUploadResponse(path, error=INVALID_PATH)
        try:
            self.box.write_file(path, content)
        except (OSError, EgressError) as error:
            return FileUploadResponse(path, error=_describe(error))
        return FileUploadResponse(path)

    def _download(self, path: str) -> FileDownloadResponse:
        if not _is_valid(path):
            return FileDownloadResponse(path, error=INVALID_PATH)
        try:
            return FileDownloadResponse(path, self.box.read_file(path))
        except (OSError, EgressError) as error:
            return FileDownloadResponse(path, error=_describe(error))

    def _seconds(self, timeout: int | None) -> int | None:
        return (self.command_timeout if timeout is None else timeout) or None

    def _response(self, result: SandboxResult) -> ExecuteResponse:
        warn_once(result.warning)
        output = followed_by(result.stdout + result.stderr, self._notes(result))
        return ExecuteResponse(output, result.exit_code, result.truncated)

    def _notes(self, result: SandboxResult) -> list[str]:
        return []


def _without_notes[Method: Callable[..., Any]](method: Method) -> Method:
    """Run a file tool on a plain back end. It parses its command's output, which another's refusal would spoil."""

    @wraps(method)
    def call(self: _PlainSandbox, *arguments: Any, **keywords: Any) -> Any:
        plain = _PlainSandbox(self.box, command_timeout=self.command_timeout)
        plain.grep_exclude_dirs = self.grep_exclude_dirs
        return method(plain, *arguments, **keywords)

    return cast(Method, call)


class EgressgateSandbox(_PlainSandbox):
    """The `backend` of `create_deep_agent`, in a running sandbox. What a command was refused follows its output."""

    ls, als = _without_notes(BaseSandbox.ls), _without_notes(BaseSandbox.als)
    read, aread = _without_notes(BaseSandbox.read), _without_notes(BaseSandbox.aread)
    edit, aedit = _without_notes(BaseSandbox.edit), _without_notes(BaseSandbox.aedit)
    write, awrite = _without_notes(BaseSandbox.write), _without_notes(BaseSandbox.awrite)
    grep, agrep = _without_notes(BaseSandbox.grep), _without_notes(BaseSandbox.agrep)
    glob, aglob = _without_notes(BaseSandbox.glob), _without_notes(BaseSandbox.aglob)

    @classmethod
    def start(cls, *, command_timeout: int = COMMAND_TIMEOUT, **settings: Any) -> Self:
        """Start a sandbox with these keywords of `Sandbox`. A `with` block stops it."""
        settings.setdefault("timeout", LIFETIME)
        box = Sandbox(**settings).start()
        warn_once(*box.warnings)
        return cls(box, command_timeout=command_timeout)

    def stop(self) -> None:
        """Stop the sandbox, and tell the user of the changes that wait for them."""
        self.box.stop()
        warn_once(*self.box.warnings)
        tell_what_waits(self.box.changes())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    @override
    def _notes(self, result: SandboxResult) -> list[str]:
        return [*notes(result), *[_TIMED_OUT] * result.timed_out]


class EgressgateProvider:
    """What `dcode --sandbox egressgate` loads. It has no base class, since `dcode` needs a newer Python than we do."""

    def __init__(self) -> None:
        self._started: dict[str, EgressgateSandbox] = {}

    @property
    def metadata(self) -> "SandboxProviderMetadata":
        from deepagents_code.integrations.sandbox_provider import SandboxProviderMetadata

        # Given ids, dcode would start the sandbox in one process and use it from another.
        return SandboxProviderMetadata(name="egressgate", working_dir="/home/sandbox", supports_sandbox_id=False)

    def get_or_create(self, *, sandbox_id: str | None = None, **settings: Any) -> EgressgateSandbox:
        if sandbox_id is not None:
            raise SetupError(_NO_IDS)
        sandbox = EgressgateSandbox.start(**settings)
        self._started[sandbox.id] = sandbox
        return sandbox

    async def aget_or_create(self, **_: Any) -> EgressgateSandbox:
        """dcode calls this only to hand the sandbox to another process."""
        raise SetupError(_NO_IDS)

    def delete(self, *, sandbox_id: str, **_: Any) -> None:
        self._started.pop(sandbox_id).stop()


def _is_valid(path: str) -> bool:
    return PurePosixPath(path).is_absolute() and not _NOT_TEXT.search(path)


def _describe(error: Exception) -> str:
    return _FILE_ERRORS.get(getattr(error, "errno", 0), str(error))
