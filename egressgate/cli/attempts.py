"""The recorded attempts that `learn` and `diff --replay` work on."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path

from msgspec.structs import replace

from egressgate.cli.logs import reading
from egressgate.cli.teams import note
from egressgate.proxy.audit.attempts import Entry
from egressgate.proxy.audit.filter import Filter
from egressgate.proxy.policy.teams import Team


@contextmanager
def attempts_in(logs: Sequence[Path], wanted: Filter, teams: Sequence[Team]) -> Iterator[Iterator[Entry]]:
    """Read the wanted attempts. With `teams`, read only their agents', whichever team each was in at the time."""
    if teams:
        wanted = replace(wanted, reach=tuple(pattern for team in teams for pattern in team.agents))
    with reading(logs) as entries:
        attempts = entries.attempts(wanted)
        first = list(islice(attempts, 1))
        yield chain(first, attempts)
    if not first and wanted != Filter():
        note("No recorded attempt matches those options. Case counts in the names of agents.")
