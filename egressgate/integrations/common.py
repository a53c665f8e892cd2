"""What the providers for agent frameworks share."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from egressgate import Changes, Refusal, SandboxResult
from egressgate.proxy.common.text import escape_controls

LIFETIME = "24h"
"""A provider's default `timeout`. The framework limits the work, and the sandbox ends with its owner in any case."""
_MOST_REFUSALS = 10
"""More would only fill the model's context."""
_warned: set[str] = set()


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Make an import that fails in this block say what to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(f"{error}. Install `egressgate[{extra}]`.", name=error.name) from error


def warn_once(*warnings: str | None) -> None:
    """Tell the user, and not the model. A task's many sandboxes would each say the same."""
    for warning in filter(None, warnings):
        if warning not in _warned:
            _warned.add(warning)
            logging.getLogger("egressgate").warning(escape_controls(warning))


def tell_what_waits(changes: Changes | None) -> None:
    """Tell the user of changes that a stopped sandbox made, if some have not reached their folder."""
    if changes and any(each.state == "waiting" for each in changes.entries()):
        logging.getLogger("egressgate").warning("\n".join(changes.summary()))


def notes(result: SandboxResult, *, refusals: bool = True) -> list[str]:
    """Return the lines that tell a model what happened to its command, where the output may not show it."""
    lines = []
    if result.out_of_memory:
        lines.append("egressgate: a process was killed for using more memory than the sandbox has.")
    if refusals:
        lines += map(_describe, result.refused[:_MOST_REFUSALS])
        if unlisted := len(result.refused[_MOST_REFUSALS:]):
            lines.append(f"egressgate: the network policy refused {unlisted} more.")
    return lines


def followed_by(output: str, lines: Iterable[str]) -> str:
    """Return the output with these lines after it. With no lines it is unchanged."""
    added = "".join(f"{line}\n" for line in lines)
    return f"{output}\n{added}" if added and output and not output.endswith("\n") else output + added


def _describe(refusal: Refusal) -> str:
    advice = refusal.detail
    if refusal.command:
        whom = f" (ask {refusal.owner})" if refusal.owner else ""
        advice = f"Only the operator can allow it{whom}, outside the sandbox, with: {refusal.command}"
    what = f"the network policy refused {refusal.target or 'a request'} ({refusal.reason})"
    return escape_controls(f"egressgate: {what}. {advice}".rstrip())
