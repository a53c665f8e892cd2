"""The files that a running proxy takes its orders from, and keeping each of them in force."""

import asyncio
import logging
import os
import shutil
from collections.abc import Callable, Coroutine
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from egressgate.proxy.access import issuers
from egressgate.proxy.access.federation import Federation
from egressgate.proxy.access.secrets import sources as secret_sources
from egressgate.proxy.access.secrets.sources import Source
from egressgate.proxy.advisories.lists import ListProblem, lists_of
from egressgate.proxy.advisories.watched import Advisories, ListReport
from egressgate.proxy.common.errors import EgressError, SetupError
from egressgate.proxy.common.governing import Governing, describe
from egressgate.proxy.common.output import report_crash
from egressgate.proxy.common.text import plural
from egressgate.proxy.common.workers import Busy, Workers
from egressgate.proxy.gate.gate import Gate
from egressgate.proxy.policy.policy import Policy
from egressgate.proxy.server.acceptance import Acceptance
from egressgate.proxy.server.policy_reader import PolicyReader
from egressgate.proxy.server.settings import Settings
from egressgate.proxy.server.state_folder import open_state, require_not_pulled
from egressgate.proxy.server.teams import with_secrets
from egressgate.proxy.server.watched_files import Unsettled, WatchedFiles

logger = logging.getLogger(__name__)

_POLL = 0.1


class Reloader[T]:
    """Loads the policy or the secrets file in a thread of its own, so that no other slow work delays a deny."""

    def __init__(self, name: str, load: Callable[[WatchedFiles], T], max_size: int) -> None:
        """Load for the first time, which raises if it fails."""
        self._name = name
        self._load = load
        self._files = WatchedFiles(max_size)
        self._thread = Workers(f"the reload of the {name}")
        self._asked = asyncio.Event()
        self._rejection: str | None = None
        self._restless: list[Path] = []
        self.current = self._files.load(load, at_once=True)
        self._in_force = self._files.paths

    @property
    def paths(self) -> set[Path]:
        """The files of what is in force, and those that the next reload would read."""
        return {*self._in_force, *self._files.paths}

    @property
    def problem(self) -> str | None:
        """Why the files on disk are not in force, while they are not."""
        return self._rejection or (_keeps_changing(self._restless) if self._restless else None)

    def ask(self) -> None:
        """Reload now, changed or not."""
        self._asked.set()

    async def run(self, apply: Callable[[T], None], on_rejected: Callable[[str], None]) -> None:
        """`apply` puts a new version in force, or raises `EgressError` having changed nothing."""
        while True:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._asked.wait(), _POLL)
            asked = self._asked.is_set()
            self._asked.clear()
            try:
                if await self._thread.run(self._files.poll) or asked:
                    loaded = await self._thread.run(partial(self._files.load, self._load, at_once=asked))
                    apply(loaded)
                    self.current, self._in_force, self._rejection = loaded, self._files.paths, None
            except Unsettled:
                pass
            except EgressError as error:
                self._reject(str(error), on_rejected)
            except Exception as error:  # The next reload may be an emergency deny.
                report_crash(error)
                self._reject(f"the loader failed with {type(error).__name__}", on_rejected)
            self._note_restless()

    def _reject(self, problem: str, on_rejected: Callable[[str], None]) -> None:
        self._rejection = problem
        logger.error("%s NOT RELOADED. The last good one stays in force.\n%s", self._name.upper(), problem)
        on_rejected(problem)

    def _note_restless(self) -> None:
        before, self._restless = self._restless, self._files.restless()
        if new := [path for path in self._restless if path not in before]:
            logger.error("%s", _keeps_changing(new))


def _keeps_changing(paths: list[Path]) -> str:
    return (
        f"{', '.join(map(str, paths))} keeps changing, so an earlier version of it is in force. "
        "Have whatever writes it pause for half a second."
    )


class LoadedFiles:
    def __init__(self, settings: Settings) -> None:
        """Load the policy, the secrets file and the list of issuers, or raise."""
        self._settings = settings
        state = open_state(settings)
        self.policy = Reloader("policy", PolicyReader(settings).load, settings.max_policy_size)
        named = settings.secrets
        load_secrets = (
            partial(secret_sources.load_sources, named)
            if named
            else partial(_load_default, state.secrets, settings.policy.parent)
        )
        self.secrets = Reloader("secrets file", load_secrets, secret_sources.MAX_SIZE)
        self.issuers = Reloader("list of issuers", partial(issuers.load_issuers, settings.issuers), issuers.MAX_SIZE)
        _require_lists(self.policy.current, settings.policy)
        self.advisories = Advisories(settings.policy)
        self.advisories.use(self.policy.current.allows)

    @property
    def policy_in_force(self) -> Policy:
        return with_secrets(self.policy.current, self.secrets.current)

    def reload(self) -> None:
        self.advisories.reload()
        self.issuers.ask()
        self.secrets.ask()
        self.policy.ask()

    def problems(self) -> dict[str, str | None]:
        return {
            "reload_error": self.policy.problem,
            "secrets_error": self.secrets.problem,
            "issuers_error": self.issuers.problem,
            "advisories_error": "\n".join(self.advisories.problems) or None,
        }

    def watch(
        self, gate: Gate, federation: Federation, prepare: Callable[[Policy], None]
    ) -> list[Coroutine[Any, Any, None]]:
        """Return the work that keeps each in force. `prepare` makes ready for a policy, or raises."""
        gaps_thread = Workers("the rules' secrets", backlog=1)
        acceptance = Acceptance(self._settings)

        def enforce(policy: Policy) -> None:
            prepare(policy)
            self.advisories.use(policy.allows)
            gate.enforce(with_secrets(policy, self.secrets.current))
            warn_of_gaps()
            logger.info("Reloaded: %s", policy)

        def warn_of_gaps() -> None:
            with suppress(Busy):  # It looks at every rule, of which a team may have too many for traffic to wait.
                gaps_thread.submit(lambda: gate.services.secrets.warn_of_gaps(gate.policy))

        def use_secrets(sources: dict[str, Source]) -> None:
            gate.services.secrets.use(sources)
            policy = with_secrets(self.policy.current, sources)
            if _unbound_by_team(policy) != _unbound_by_team(gate.policy):
                gate.enforce(policy)
            warn_of_gaps()
            gate.recorder.write("secrets", {"action": "loaded", "names": sorted(sources)})
            logger.info("Reloaded the secrets file: %s.", plural(len(sources), "secret"))

        def secrets_rejected(problem: str) -> None:
            gate.recorder.write("secrets", {"action": "rejected"})  # The problem may quote a pasted secret.

        def use_issuers(listed: tuple[issuers.Issuer, ...]) -> None:
            federation.use(listed)
            gate.services.judge.agents_by_issuer = issuers.agents_by_issuer(listed)
            gate.revalidator.revalidate_all()
            gate.recorder.write("issuers", {"action": "loaded", "names": sorted({each.keys.issuer for each in listed})})
            logger.info("Reloaded the list of issuers: %s.", plural(len(listed), "issuer"))

        def issuers_rejected(problem: str) -> None:
            gate.recorder.write("issuers", {"action": "rejected"})

        def record_list(report: ListReport) -> None:
            action = "rejected" if report.problem else "loaded"
            gate.recorder.write("advisories", {"action": action, "names": [report.path]})

        self.advisories.listeners.append(record_list)
        gate.metrics.stale_advisories.set_function(lambda: bool(self.advisories.problems))
        gate.metrics.stale_issuers.set_function(lambda: self.issuers.problem is not None)
        gate.metrics.stale_policy.set_function(lambda: self.policy.problem is not None)
        gate.metrics.stale_secrets.set_function(lambda: self.secrets.problem is not None)
        return [
            self.policy.run(enforce, gate.recorder.policy_rejected),
            self.secrets.run(use_secrets, secrets_rejected),
            self.issuers.run(use_issuers, issuers_rejected),
            self.advisories.run(),
            self.advisories.keep_records_while(lambda: acceptance.is_required),
        ]

    def describe(self) -> Governing:
        """Describe every file that no sandbox may change. This blocks."""
        settings, sources = self._settings, self.secrets.current.values()
        commands = [file for source in sources for file in _files_of_command(source)]
        public = [*self.policy.paths, *commands, settings.hosts_file, settings.audit_path]
        public += filter(None, [*settings.origin_ca, *settings.upstream_ca, settings.store_ca])
        keys = [settings.ca_key_file, settings.admin_token_file, settings.audit_key_file, *settings.export_keys]
        public += [*self.issuers.paths, *settings.export_files]
        for entry in self.issuers.current:
            public += filter(None, (entry.keys.file, entry.keys.ca))
            keys += (entry.keys.token_file, entry.sign_in.client_secret_file if entry.sign_in else None)
        private = [*self.secrets.paths, *filter(None, [*keys, *(source.file for source in sources)])]
        return describe(settings.state_dir, public, private, map(Path, self.advisories.paths))


def _require_lists(policy: Policy, file: Path) -> None:
    """Raise if a top-level rule names a list that is not there. What a list holds is read while the proxy serves."""
    for path in lists_of((rule for rule in policy.allows if not rule.team), file):
        if not os.access(path, os.R_OK):
            problem = ListProblem("does not exist, or may not be read").describe(path)
            raise SetupError(
                f"{problem} Put it there, or correct `advisories`. In a container, it must be mounted too."
            )


def _unbound_by_team(policy: Policy) -> list[tuple[str, ...]]:
    return [team.unbound_secrets for team in policy.teams.values()]


def _load_default(path: Path, project: Path, files: WatchedFiles) -> dict[str, Source]:
    """Load the state folder's own secrets file, which a `git pull` replaces without a word, since git ignores it."""
    if sources := secret_sources.load_sources(path, files, optional=True):
        require_not_pulled(path, project)
    return sources


def _files_of_command(source: Source) -> list[Path]:
    """Return the program of a secret's command, and each argument that names a file."""
    if not (source.folder and source.command):
        return []
    words = filter(None, (shutil.which(source.command[0]), *source.command))
    return [source.folder / word for word in words if os.path.lexists(source.folder / word)]
