"""The result of a check of the machine, with the command that fixes it."""

from enum import StrEnum, auto

from msgspec import Struct

from egressgate.proxy.common.errors import SetupError


class Status(StrEnum):
    OK = auto()
    WARN = auto()
    FAIL = auto()
    SKIPPED = auto()


class Finding(Struct, frozen=True):
    check: str
    status: Status
    detail: str
    fix: str | None = None
    """A shell command that fixes the problem, if there is one."""

    def __str__(self) -> str:
        return _with_fix(self.detail, self.fix)


class CheckFailed(SetupError):
    """Something about the machine keeps the stack from working."""

    def __init__(self, detail: str, fix: str | None = None) -> None:
        super().__init__(_with_fix(detail, fix))
        self.detail = detail
        self.fix = fix


class CheckWarning(CheckFailed):
    """The operator should know of this, but it does not keep the stack from starting."""


def _with_fix(detail: str, fix: str | None) -> str:
    return f"{detail} Run: {fix}" if fix else detail
