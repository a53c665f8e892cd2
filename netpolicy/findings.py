"""The result of one check of `doctor` or `verify`, with the command that fixes it."""

from enum import StrEnum, auto

from msgspec import Struct

from egressgate.proxy.common.errors import SetupError


class Outcome(StrEnum):
    PASS = auto()
    WARN = auto()
    FAIL = auto()
    INCONCLUSIVE = auto()
    """The check could not be made, or proves nothing."""
    UNENFORCED = auto()
    """This machine cannot enforce the limit, and the back end says so whenever it starts a sandbox."""


class Finding(Struct, frozen=True, omit_defaults=True):
    name: str
    outcome: Outcome
    detail: str
    fix: str | None = None
    """A shell command that fixes the problem, if there is one."""

    def __str__(self) -> str:
        return _with_fix(self.detail, self.fix)


def finding(name: str, claim: str, *, failure: str | None, doubt: str | None = None) -> Finding:
    """Return a finding that fails if there is a failure, is inconclusive if there is a doubt, and otherwise passes."""
    if failure:
        return Finding(name, Outcome.FAIL, failure)
    return Finding(name, Outcome.INCONCLUSIVE, doubt) if doubt else Finding(name, Outcome.PASS, claim)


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
