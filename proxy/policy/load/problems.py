"""The errors in a policy. Each gives the file, the line and the fix."""

from collections.abc import Callable, Iterable, Sequence

from msgspec import Struct

from egressgate.proxy.common.errors import EgressError
from egressgate.proxy.common.text import escape_controls

_MAX_SHOWN = 20


class Problem(Struct, frozen=True):
    file: str
    line: int | None
    message: str

    @classmethod
    def at(cls, source: str, message: str) -> "Problem":
        """Return a problem at `source`, which is written as file:line."""
        file, _, line = source.rpartition(":")
        return cls(file, int(line), message)

    def __str__(self) -> str:
        place = self.file if self.line is None else f"{self.file}:{self.line}"
        return escape_controls(f"{place}: {self.message}")


class PolicyError(EgressError):
    """The policy has problems that its author must fix. No part of such a policy is ever used."""

    def __init__(self, problems: Iterable[Problem], *, transient: bool = False) -> None:
        self.problems = tuple(problems)
        self.transient = transient
        """Whether the machine was short of something, so that the same files may load at the next try."""
        super().__init__("\n".join(summarise(self.problems)))


def summarise[T](problems: Sequence[T], describe: Callable[[T], object] = str) -> tuple[str, ...]:
    """Return a line for each of the first few problems, and one that counts the rest."""
    more = [f"... and {len(problems) - _MAX_SHOWN} more"] if len(problems) > _MAX_SHOWN else []
    return (*(str(describe(each)) for each in problems[:_MAX_SHOWN]), *more)


class ParseError(Exception):
    """One problem, raised where only the line is known. The loader adds the file."""

    def __init__(self, line: int | None, message: str) -> None:
        super().__init__(message)
        self.line = line


def quoted(text: str) -> str:
    return f'"{text[:80]}..."' if len(text) > 80 else f'"{text}"'
