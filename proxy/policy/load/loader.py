"""Loading a policy from its files. The result is the whole policy, or a `PolicyError` that lists what is wrong."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from msgspec.structs import replace

from egressgate.proxy.common.errors import SHORTAGES
from egressgate.proxy.common.units import format_size
from egressgate.proxy.policy import keys
from egressgate.proxy.policy.agents import Audience
from egressgate.proxy.policy.examples import Expectation
from egressgate.proxy.policy.keys import SETTINGS
from egressgate.proxy.policy.load.content import from_folder
from egressgate.proxy.policy.load.document import Node, ValueCounter, decode_text
from egressgate.proxy.policy.load.files import MAX_SIZE, MAX_VALUES, ON_DISK, Files
from egressgate.proxy.policy.load.problems import ParseError, PolicyError, Problem, quoted, summarise
from egressgate.proxy.policy.load.sections import Allows, ParsedFile, cancellations, parse_file
from egressgate.proxy.policy.load.teams import read_team, read_team_file
from egressgate.proxy.policy.load.values import read_audience, read_choice, read_file_name, read_mapping, read_text
from egressgate.proxy.policy.policy import Policy
from egressgate.proxy.policy.rule_set import RuleSet
from egressgate.proxy.policy.rules import Rule
from egressgate.proxy.policy.teams import Team
from egressgate.proxy.policy.terms import Mode

_MAX_INCLUDE_DEPTH = 16
_TAINT_NEEDS_IDENTITY = "an agent could shed this `taint` by leaving out its token. Remove `identity: optional`."

_BEFORE_FIRST_KEY = r"""(?:[\s{"']|[#%].*|---|&\S+)*+"""
_START = re.compile(rf"""{_BEFORE_FIRST_KEY}(?:(?:egress|<<|{"|".join(keys.SECTION)})["']?\s*:|\Z)""", re.IGNORECASE)


def load_policy(
    path: str | os.PathLike[str] = "egress.yaml",
    *,
    max_size: int = MAX_SIZE,
    max_values: int = MAX_VALUES,
    before_read: Callable[[Path], object] = lambda path: None,
    files: Files = ON_DISK,
) -> Policy:
    """Load a policy with its includes and its teams' files, and raise `PolicyError` if any of them has a problem.

    `before_read` is called with each path, so that a caller can watch the file.
    """
    return PolicyLoader(Path(path), max_size, max_values).load(files, before_read, strict=True)


class _Cache:
    """What each file of one load was read as, by its contents."""

    def __init__(self) -> None:
        self.files: dict[tuple[str, bytes, Audience, bool], ParsedFile] = {}
        self.teams: dict[tuple[Team, bytes], tuple[Team, list[Problem]]] = {}


class PolicyLoader:
    """Loads one policy again and again. A file that has not changed since the last time is not parsed again."""

    def __init__(self, path: Path, max_size: int, max_values: int) -> None:
        self._path, self._max_size, self._max_values = path, max_size, max_values
        self._cache = _Cache()

    def load(self, files: Files, before_read: Callable[[Path], object], *, strict: bool = False) -> Policy:
        """Unless it is `strict`, a team whose file does not load comes with its `problems` and no rules."""
        return self._begin(files, before_read).load(self._path, strict)

    def load_top_level(self, files: Files, before_read: Callable[[Path], object]) -> tuple[Policy, dict[str, bytes]]:
        """Return the policy with teams that have no rules yet, and the bytes of each team's file that can be read."""
        one = self._begin(files, before_read)
        return one.load(self._path, strict=False, parse_teams=False), one.team_files

    def _begin(self, files: Files, before_read: Callable[[Path], object]) -> "_Load":
        one = _Load(self._max_size, self._max_values, before_read, files, self._cache)
        self._cache = one.cache
        return one


class _Load:
    def __init__(
        self, max_size: int, max_values: int, before_read: Callable[[Path], object], files: Files, earlier: _Cache
    ) -> None:
        self._earlier = earlier
        self.cache = _Cache()
        self._files = files
        self._max_size = max_size
        self._size = 0
        self._counter = ValueCounter(max_values)
        self._before_read = before_read
        self._problems: list[Problem] = []
        self._loaded: set[tuple[str, Audience]] = set()
        self._allows = Allows()
        self._denies: list[Rule] = []
        self._tests: list[Expectation] = []
        self._teams: list[Team] = []
        self._mode = Mode.ENFORCE
        self._asks = self._asks_when_tainted = self._starved = False
        self._requires_identity: bool | None = None
        self.team_files: dict[str, bytes] = {}

    def load(self, path: Path, strict: bool, parse_teams: bool = True) -> Policy:
        self._path = path
        try:
            self._load_file(path, (), ())
        except OSError as error:
            fix = "Give its path with --policy, or start one with `egressgate init`."
            fix = "Raise `ulimit -n`, or free some memory." if self._starved else fix
            self._problems.append(Problem(str(path), None, f"cannot read the policy: {error.strerror}. {fix}"))
        self._problems += self._ids_of_teams()
        teams = [self._load_team(team, strict, parse_teams) for team in self._teams]
        allows = RuleSet(self._allows)
        policy = Policy(
            allows,
            self._denies,
            self._mode,
            asks_by_default=self._asks,
            asks_when_tainted=self._asks_when_tainted,
            requires_identity=self._requires_identity,
            tests=self._tests,
            teams=teams,
        )
        self._problems += cancellations(allows.by_host)
        if self._requires_identity is False:
            rules = policy.allows if strict else self._allows  # Otherwise a team's rule only refuses its own traffic.
            self._problems += (Problem.at(rule.source, _TAINT_NEEDS_IDENTITY) for rule in rules if rule.taint)
        if self._problems:
            raise PolicyError(self._problems, transient=self._starved)
        return policy

    @contextmanager
    def _collecting_problems(self, file: str) -> Iterator[None]:
        try:
            yield
        except ParseError as error:
            self._problems.append(Problem(file, error.line, str(error)))

    def _load_file(self, path: Path, parents: tuple[str, ...], audience: Audience) -> None:
        file, identity = str(path), self._files.identity(path)
        self._loaded.add((identity, audience))
        with self._collecting_problems(file):
            parsed = self._parse(file, self._read(path), audience, bool(parents))
            with self._collecting_problems(file):
                self._read_settings(parsed.settings, included=bool(parents))
            top = self._path.parent
            folder = path.parent.relative_to(top) if path.is_relative_to(top) else path.parent
            allows = (from_folder(rule, folder) for rule in parsed.allows) if folder.parts else parsed.allows
            self._problems += [*parsed.problems, *self._allows.extend(allows)]
            self._denies += parsed.denies
            self._tests += parsed.tests
            for node in parsed.teams:
                with self._collecting_problems(file):
                    if parents:
                        raise ParseError(node.line, "an included file cannot have `teams`. List them in the main file.")
                    self._teams.append(read_team(node, path, self._mode, self._teams))
            for node in parsed.includes:
                with self._collecting_problems(file):
                    self._include(node, path, (*parents, identity), audience)

    def _parse(self, file: str, data: bytes, audience: Audience, included: bool) -> ParsedFile:
        key = (file, data, audience, included)
        if parsed := self._earlier.files.get(key):
            self._counter.add(parsed.values, 1)
        else:
            parsed = parse_file(*key, self._counter)
        self.cache.files[key] = parsed
        return parsed

    def _read(self, path: Path) -> bytes:
        self._before_read(path)
        try:
            data = read_policy_file(self._files, path, self._path, max(self._max_size - self._size, 0) + 1)
        except OSError as error:
            self._starved |= error.errno in SHORTAGES
            raise
        self._size += len(data)
        if self._size > self._max_size:
            limit = format_size(self._max_size)
            raise ParseError(None, f"the policy is larger than {limit}. Shorten it, or raise --max-policy-size.")
        return data

    def _read_settings(self, fields: dict[str, Node], included: bool) -> None:
        given = {key: read_text(fields[key], key).lower() for key in SETTINGS if key in fields}
        if given.get("default") == "allow":
            raise ParseError(
                fields["default"].line, "the default cannot be allow. To watch before enforcing, use `mode: report`."
            )
        for key, text in given.items():
            read_choice(fields[key], key, SETTINGS[key].choices)
            if included and (key, text) != ("default", "deny"):
                raise ParseError(fields[key].line, f"an included file cannot set `{key}`. Set it in the main file.")
        if not included:
            self._mode = Mode(given.get("mode", Mode.ENFORCE))
            self._asks = given.get("default") == "ask"
            self._asks_when_tainted = given.get("when_tainted") == "ask"
            self._requires_identity = given["identity"] == "required" if "identity" in given else None
            if self._asks and self._mode is Mode.REPORT:
                raise ParseError(
                    fields["mode"].line, "`mode: report` and `default: ask` both decide on unlisted names. Keep one."
                )

    def _load_team(self, team: Team, strict: bool, parse: bool) -> Team:
        self._before_read(path := Path(team.file))
        try:
            key = (team, read_policy_file(self._files, path, self._path, self._max_size + 1))
        except OSError as error:
            if error.errno in SHORTAGES:  # The file is not at fault, so the whole load is tried again.
                self._starved = True
                self._problems.append(Problem(team.file, None, f"cannot be read for now: {error.strerror}."))
                return team
            fix = "Paths start at this file's folder. A team with no rules has a file that says `allow: []`."
            problems = [Problem.at(team.source, f"cannot read {path}: {error.strerror}. {fix}")]
        else:
            if not parse:
                self.team_files[team.name] = key[1]
                return team
            read = self._earlier.teams.get(key) or read_team_file(*key, self._max_size, self._counter.limit)
            team, problems = self.cache.teams[key] = read
        if strict:
            self._problems += (replace(each, message=f"in team {team.name}, {each.message}") for each in problems)
        return replace(team, problems=summarise(problems))

    def _ids_of_teams(self) -> Iterator[Problem]:
        """Yield a problem for each top-level rule whose id a team could take, and with it the rule's budgets."""
        names = {team.name for team in self._teams}
        for rule in (*self._allows, *self._denies) if names else ():
            if "/" in rule.id and (name := rule.id.partition("/")[0]) in names:
                yield Problem.at(rule.source, f"ids that start with {name}/ belong to team {name}. Choose another.")

    def _include(self, node: Node, parent: Path, parents: tuple[str, ...], audience: Audience) -> None:
        if isinstance(node.value, dict):
            fields = read_mapping(node, "an include", keys.INCLUDE)
            node, audience = (
                fields.get("file", Node(node.line, None)),
                (*audience, *read_audience(fields.get("agents"))),
            )
        name = read_file_name(node, "include")
        path = parent.parent / name
        identity = self._files.identity(path)
        if identity in parents:
            raise ParseError(node.line, f"{quoted(name)} leads back to this file. Remove one of the includes.")
        if len(parents) > _MAX_INCLUDE_DEPTH:
            raise ParseError(node.line, f"includes are nested more than {_MAX_INCLUDE_DEPTH} deep. Flatten them.")
        try:
            if (identity, audience) in self._loaded:
                self._before_read(path)  # The same file by another path, which may come to lead elsewhere.
            else:
                self._load_file(path, parents, audience)
        except OSError as error:
            raise ParseError(
                node.line, f"cannot read {path}: {error.strerror}. Paths start at this file's folder."
            ) from None


def read_policy_file(files: Files, path: Path, policy: Path, max_bytes: int) -> bytes:
    """Read one of a policy's files. Raise `OSError` if it is outside the policy's folder, and is something else."""
    data = files.read(path, max_bytes)
    if not Path(files.identity(path)).is_relative_to(files.identity(policy.parent)):
        with suppress(ParseError):  # The loader says what is wrong with its encoding.
            if not _START.match(decode_text(data)):
                raise OSError(0, "it is outside the policy's folder, and does not start with a key of a policy")
    return data
