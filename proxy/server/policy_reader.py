"""Loading the policy for a running proxy, so that nothing a team saves delays the top level or another team.

A reload reads the top-level files itself. Each team's file is read and tested in another thread, for which the reload
waits only a moment. A team that takes longer keeps its earlier rules, and causes another reload when it is ready.
"""

import concurrent.futures
import logging
import sys
import time
from concurrent.futures import Future

from msgspec import Struct
from msgspec.structs import replace

from egressgate.proxy.common.errors import SetupError
from egressgate.proxy.common.output import report_crash
from egressgate.proxy.common.workers import Workers
from egressgate.proxy.policy.load.fallback import TeamFallback, TeamVersion, meanwhile
from egressgate.proxy.policy.load.problems import Problem, summarise
from egressgate.proxy.policy.load.teams import read_team_file
from egressgate.proxy.policy.policy import Policy
from egressgate.proxy.policy.teams import Team
from egressgate.proxy.server.acceptance import Acceptance
from egressgate.proxy.server.settings import Settings
from egressgate.proxy.server.watched_files import WatchedFiles

logger = logging.getLogger(__name__)

_TIMEOUT = 0.2
"""Seconds for which a reload waits for the teams, so that files which were saved together take effect together."""
_THREADS = 8
_SWITCH_INTERVAL = 0.0005
"""Seconds for which a busy thread keeps the interpreter from one that returns from a system call. Python's is 5 ms."""


class _Inputs(Struct, frozen=True):
    """Everything on which a team's version depends."""

    top_level: object
    entry: Team
    data: bytes | None
    """The team's file. If that cannot be read, the entry has the problem."""


class _Job(Struct, frozen=True):
    inputs: _Inputs
    result: Future[TeamVersion]


class PolicyReader:
    def __init__(self, settings: Settings) -> None:
        self._acceptance = Acceptance(settings)
        self._limits = settings.max_policy_size, settings.max_policy_values
        self._loader = settings.policy_loader()
        self._fallback = TeamFallback()
        self._threads = Workers("the teams' files", _THREADS, backlog=sys.maxsize)
        self._teams: dict[str, _TeamReader] = {}
        self._timeout: float | None = None
        """The first load waits for every team, since there is no traffic yet."""
        sys.setswitchinterval(_SWITCH_INTERVAL)

    def load(self, files: WatchedFiles) -> Policy:
        """Load the policy, and refuse it if one of its top-level tests shows that it is too open. This blocks."""
        policy, contents = self._loader.load_top_level(files, files.watch)
        files.require_settled()
        self._require_accepted(files)
        top = policy.with_teams(())
        # The digest does not tell a `model` rule's standard routes from a list of just the earliest of them.
        top_level = top.digest, [rule.requests for rule in top.allows], policy.top_level_tests
        inputs = {name: _Inputs(top_level, entry, contents.get(name)) for name, entry in policy.teams.items()}
        readers = {name: self._teams.get(name) or _TeamReader(self._fallback, self._limits) for name in inputs}
        self._teams |= readers
        started = [reader.start(self._threads, policy, inputs[name]) for name, reader in readers.items()]
        concurrent.futures.wait(filter(None, started), self._timeout)
        versions = [reader.version(policy, inputs[name], files) for name, reader in readers.items()]
        policy, failures = self._fallback.accept(policy, versions, time.time())
        self._teams, self._timeout = readers, _TIMEOUT
        for line in summarise(failures, lambda each: Problem.at(each.test.source, str(each))):
            logger.warning("%s", line)  # These only warn, so that nothing blocks an emergency deny.
        return policy.prepared()

    def _require_accepted(self, files: WatchedFiles) -> None:
        """Raise if a sandbox needs the policy to be accepted, and the very bytes that this load reads are not."""
        acceptance = self._acceptance
        seen = acceptance.stamp()
        try:
            if not acceptance.is_required or acceptance.review(files).is_accepted:
                return
            why = "The policy has changed, and waits for you to accept it with `egressgate trust`."
        except OSError as error:
            seen, why = None, f"Cannot tell yet whether you have accepted the policy: {error.strerror}."
        files.load_again_when(lambda: acceptance.stamp() not in (None, seen))
        raise SetupError(why)


class _TeamReader:
    """Reads one team's file. It has one job at a time, so a team that saves without pause occupies one thread."""

    def __init__(self, fallback: TeamFallback, limits: tuple[int, int]) -> None:
        self._fallback, self._limits = fallback, limits
        self._job: _Job | None = None
        self._earlier: Team | None = None
        """The result of the job before that one."""
        self._loaded: tuple[bytes, Team] | None = None
        """The last file that had no problem, and what it was read as."""

    def start(self, threads: Workers, policy: Policy, inputs: _Inputs) -> Future[TeamVersion] | None:
        """Start a job and return it, unless the last one had the same inputs or is still running."""
        if self._job:
            if self._job.inputs == inputs or not self._job.result.done():
                return None
            self._earlier = self._job.result.result().team
        self._job = _Job(inputs, threads.submit(self._choose, policy, inputs))
        return self._job.result

    def version(self, policy: Policy, inputs: _Inputs, files: WatchedFiles) -> TeamVersion:
        """Return the job's result if it is ready. Otherwise, have the files loaded again when the job ends."""
        assert self._job
        if self._job.result.done() and self._job.inputs == inputs:
            return self._job.result.result()
        self._job.result.add_done_callback(lambda _: files.load_again())
        return meanwhile(policy, inputs.entry, self._earlier, time.time())

    def _choose(self, policy: Policy, inputs: _Inputs) -> TeamVersion:
        try:
            return self._fallback.choose(policy, self._read(inputs.entry, inputs.data), time.time())
        except Exception as error:  # Whatever a team's file causes is a problem of that team alone.
            report_crash(error)
            problem = f"{inputs.entry.file}: the loader failed with {type(error).__name__}."
            return TeamVersion(replace(inputs.entry, problems=(problem,)).suspended())

    def _read(self, entry: Team, data: bytes | None) -> Team:
        if data is None:
            return entry
        if self._loaded and self._loaded[0] == data and entry.reads_as(self._loaded[1]):
            return entry.with_rules_of(self._loaded[1])
        team, problems = read_team_file(entry, data, *self._limits)
        if not problems:
            self._loaded = data, team
        return replace(team, problems=summarise(problems))
