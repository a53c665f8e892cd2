"""Loading a policy from its files. The result is the whole policy, or a `PolicyError` that lists what is wrong."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from egressgate.proxy.common.units import format_size
from egressgate.proxy.policy.agents import Audience
from egressgate.proxy.policy.expectations import Expectation
from egressgate.proxy.policy.load.document import Node, ValueCounter, parse_document
from egressgate.proxy.policy.load.encoding import decode_text
from egressgate.proxy.policy.load.entries import read_allow, read_deny
from egressgate.proxy.policy.load.expectations import read_test
from egressgate.proxy.policy.load.files import MAX_SIZE, MAX_VALUES, ON_DISK, SHORTAGES, Files
from egressgate.proxy.policy.load.governance import read_audience
from egressgate.proxy.policy.load.problems import ParseError, PolicyError, Problem, quoted
from egressgate.proxy.policy.load.values import read_choice, read_list, read_mapping, read_text
from egressgate.proxy.policy.policy import Mode, Policy
from egressgate.proxy.policy.rules import Rule

_MAX_INCLUDE_DEPTH = 16
SETTINGS = {"default": ("deny", "ask"), "mode": tuple(Mode), "identity": ("optional", "required")}
KEYS = (*SETTINGS, "include", "allow", "deny_explicit", "tests")


def load_policy(
    path: str | os.PathLike[str] = "egress.yaml",
    *,
    max_size: int = MAX_SIZE,
    max_values: int = MAX_VALUES,
    before_read: Callable[[Path], object] = lambda path: None,
    files: Files = ON_DISK,
) -> Policy:
    """Load a policy and its includes. `before_read` is called with each path, so that a caller can watch the file."""
    return PolicyLoader(Path(path), max_size, max_values).load(files, before_read)


class _ParsedFile(Struct, frozen=True):
    """What one file says by itself."""

    settings: dict[str, Node]
    allows: list[Rule]
    denies: list[Rule]
    tests: list[Expectation]
    includes: list[Node]
    problems: list[Problem]
    values: int


type _ParsedFiles = dict[tuple[str, bytes, Audience, bool], _ParsedFile]


class PolicyLoader:
    """Loads one policy again and again. A file that has not changed since the last time is not parsed again."""

    def __init__(self, path: Path, max_size: int, max_values: int) -> None:
        self._path, self._max_size, self._max_values = path, max_size, max_values
        self._parsed: _ParsedFiles = {}

    def load(self, files: Files, before_read: Callable[[Path], object]) -> Policy:
        one = _Load(self._max_size, self._max_values, before_read, files, self._parsed)
        try:
            return one.load(self._path)
        finally:
            self._parsed = one.parsed


class _Load:
    def __init__(
        self, max_size: int, max_values: int, before_read: Callable[[Path], object], files: Files, earlier: _ParsedFiles
    ) -> None:
        self._earlier = earlier
        self.parsed: _ParsedFiles = {}
        self._files = files
        self._max_size = max_size
        self._size = 0
        self._counter = ValueCounter(max_values)
        self._before_read = before_read
        self._problems: list[Problem] = []
        self._loaded: set[tuple[str, Audience]] = set()
        self._allows: dict[str, Rule] = {}
        self._denies: list[Rule] = []
        self._tests: list[Expectation] = []
        self._listening: dict[int, Rule] = {}
        self._mode = Mode.ENFORCE
        self._asks = self._requires_identity = self._starved = False

    def load(self, path: Path) -> Policy:
        try:
            self._load_file(path, (), ())
        except OSError as error:
            fix = "Give its path with --policy, or start one with `egressgate init`."
            fix = "Raise `ulimit -n`, or free some memory." if self._starved else fix
            self._problems.append(Problem(str(path), None, f"cannot read the policy: {error.strerror}. {fix}"))
        policy = Policy(
            self._allows.values(),
            self._denies,
            self._mode,
            asks_by_default=self._asks,
            requires_identity=self._requires_identity,
            tests=self._tests,
        )
        self._problems += [_cancellation(*pair) for pair in policy.cancellations()]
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
            self._problems += parsed.problems
            for rule in parsed.allows:
                if clash := self._add_allow(rule):
                    self._problems.append(Problem.at(rule.source, clash))
            self._denies += parsed.denies
            self._tests += parsed.tests
            for node in parsed.includes:
                with self._collecting_problems(file):
                    self._include(node, path, (*parents, identity), audience)

    def _parse(self, file: str, data: bytes, audience: Audience, included: bool) -> _ParsedFile:
        key = (file, data, audience, included)
        if parsed := self._earlier.get(key):
            self._counter.add(parsed.values, 1)
        else:
            parsed = _parse_file(*key, self._counter)
        self.parsed[key] = parsed
        return parsed

    def _read(self, path: Path) -> bytes:
        self._before_read(path)
        try:
            data = self._files.read(path, max(self._max_size - self._size, 0) + 1)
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
            read_choice(fields[key], key, SETTINGS[key])
            if included and text != "deny":
                raise ParseError(fields[key].line, f"an included file cannot set `{key}`. Set it in the main file.")
        if not included:
            self._mode = Mode(given.get("mode", Mode.ENFORCE))
            self._asks, self._requires_identity = given.get("default") == "ask", given.get("identity") == "required"
            if self._asks and self._mode is Mode.REPORT:
                raise ParseError(
                    fields["mode"].line, "`mode: report` and `default: ask` both decide on unlisted names. Keep one."
                )

    def _add_allow(self, rule: Rule) -> str | None:
        """Return how the rule clashes with an earlier one, if it does."""
        other = self._listening.setdefault(rule.listen, rule) if rule.listen else rule
        if other is not rule and other.only_destination != rule.only_destination:
            return f"the rule at {other.source} also listens on port {rule.listen}. Choose another."
        earlier = self._allows.setdefault(rule.id, rule)
        if earlier is not rule and replace(earlier, source=rule.source) != rule:
            return (
                f"a different rule at {earlier.source} also has the id {quoted(rule.id)}. "
                "Merge the two, or give one an `id` of its own. A file for several agents is included once, for all."
            )
        return None

    def _include(self, node: Node, parent: Path, parents: tuple[str, ...], audience: Audience) -> None:
        if isinstance(node.value, dict):
            fields = read_mapping(node, "an include", ["file", "agents"])
            node, audience = (
                fields.get("file", Node(node.line, None)),
                (*audience, *read_audience(fields.get("agents"))),
            )
        name = read_text(node, "include")
        if not name.isprintable():
            raise ParseError(node.line, "this file name has a control character in it. Remove it.")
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


def _parse_file(file: str, data: bytes, audience: Audience, included: bool, counter: ValueCounter) -> _ParsedFile:
    before, problems = counter.count, []
    fields = _egress_section(parse_document(decode_text(data), counter), included)

    def each[T](key: str, read: Callable[[Node], T]) -> list[T]:
        entries = []
        for node in read_list(fields.get(key)):
            try:
                entries.append(read(node))
            except ParseError as error:
                problems.append(Problem(file, error.line, str(error)))
        return entries

    return _ParsedFile(
        {key: fields[key] for key in SETTINGS if key in fields},
        each("allow", lambda node: read_allow(node, file, audience)),
        each("deny_explicit", lambda node: read_deny(node, file)),
        each("tests", lambda node: read_test(node, file)),
        read_list(fields.get("include")),
        problems,
        counter.count - before,
    )


def _cancellation(unrestricted: Rule, restricted: Rule) -> Problem:
    return Problem.at(
        unrestricted.source,
        f"this rule has no restrictions, so it cancels those of rule {restricted.id} at {restricted.source}. "
        'Remove it, or give the two different `agents`. If it is meant, say so with requests: ["* /**"].',
    )


def _egress_section(document: Node, included: bool) -> dict[str, Node]:
    # An empty file is never "no rules": it is what a reader sees while an editor saves.
    if document.value is None:
        raise ParseError(1, "the file is empty. A policy with no rules is `egress: {default: deny}`.")
    if isinstance(document.value, dict) and (section := document.value.keys() & KEYS):
        if included and "egress" not in document.value:
            return read_mapping(document, "an included file", KEYS)
        key = min(section)
        raise ParseError(document.value[key].line, f"`{key}` belongs under `egress:`. Indent it below that line.")
    if not isinstance(document.value, dict) or not document.value:
        raise ParseError(document.line, "a policy starts with `egress:`, with `allow:` and its hosts below that.")
    return read_mapping(read_mapping(document, "the file", ["egress"])["egress"], "`egress`", KEYS)
