"""YAML as a tree of text that remembers its lines.

YAML's own typing is never applied, so `10:22` is not a number and `no` is not false: each key's
reader says what its text means. The tree is built from the parser's events, so that depth and alias
expansion are bounded before they cost anything.
"""

import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path

import yaml
from msgspec import Struct

from egressgate.proxy.common.units import format_size
from egressgate.proxy.policy.load.files import ON_DISK, Files
from egressgate.proxy.policy.load.problems import ParseError, PolicyError, Problem, quoted

# Pasted from a web page or a document, these look like spaces and are meant as spaces.
_WIDE_SPACE = re.compile("[\u00a0\u2000-\u200a\u202f\u3000]")
# YAML ends a line at U+0085, U+2028 and U+2029, and a reviewer's screen does not, so a rule could hide in
# a comment. Direction overrides can disguise one too. YAML itself forbids the other control characters.
_INVISIBLE = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ufffe\uffff]")

SAFE_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_MAX_DEPTH = 16
_MAX_SETTINGS = 100_000
_NULLS = frozenset(("", "~", "null", "Null", "NULL"))
_TYPING_TAGS = frozenset(f"tag:yaml.org,2002:{name}" for name in ("bool", "int", "float"))
_PLAIN_TAGS = _TYPING_TAGS | {f"tag:yaml.org,2002:{name}" for name in ("str", "timestamp", "seq", "map")}
_LIKELY_CAUSES = (
    (re.compile(r"^[ -]*\t"), "YAML does not allow a tab here. Indent with spaces."),
    (
        re.compile(r"(?:^|[\s\[,])\*(?:[.:\s]|$)"),
        'a value that starts with * needs quotes, as in "*.example.org".',
    ),
    (
        re.compile(r"\[[0-9a-fA-F.]*:[0-9a-fA-F:.]*\]"),
        'an IPv6 address needs quotes, as in "[2001:db8::1]:443".',
    ),
    (re.compile(r"(?:^\s*-\s+|:\s+|[\[,]\s*)@"), 'a value that starts with @ needs quotes, as in "@acme/*".'),
    (re.compile("[\u2018\u2019\u201c\u201d]"), 'curly quotes are not quotes to YAML. Use straight ones: ".'),
    (re.compile(r"^\s*```"), "this is a Markdown fence. Delete it, and the one at the end."),
    (re.compile(r"^(?:<{7}|={7}|>{7})"), "a merge conflict is still open here. Resolve it."),
    (re.compile(r"^[^#]*\w: [^#{\"']*: "), "a value with a colon and a space in it needs quotes."),
)


def decode_text(data: bytes) -> str:
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise ParseError(line, f"this is not {error.encoding.upper()} text. Save the file as UTF-8.") from None
    text = text.lstrip("\ufeff").removesuffix("\x1a").replace("\r\n", "\n").replace("\r", "\n")
    if found := _INVISIBLE.search(text):
        line = text.count("\n", 0, found.start()) + 1
        raise ParseError(line, f"there is an invisible character here (U+{ord(found[0]):04X}). Delete it.")
    return _WIDE_SPACE.sub(" ", text)


class Node(Struct, frozen=True, gc=False):
    line: int
    value: "str | list[Node] | dict[str, MappingEntry] | None"
    is_alias: bool = False
    is_typed: bool = False
    """Whether YAML's own typing could make this text a boolean or a number. In quotes, it cannot."""


class MappingEntry(Struct, frozen=True, gc=False):
    """One key of a mapping. The mapping holds the entry under the key's trimmed, lower-case name."""

    line: int
    node: Node
    key: str
    """The key as it was written."""


class ValueCounter:
    """Counts a policy's values against a limit. Each alias counts at its full size."""

    def __init__(self, values: int) -> None:
        self.limit = values
        self.count = 0

    def add(self, values: int, line: int) -> None:
        self.count += values
        if self.count > self.limit:
            raise ParseError(
                line,
                f"with its aliases and `hosts` expanded, the policy has more than {self.limit:,} values. "
                "Shorten it, or raise --max-policy-values.",
            )


def load_document[T](
    path: Path, what: str, read: Callable[[Node], T], max_size: int, files: Files = ON_DISK, if_missing: T | None = None
) -> T:
    """Return what `read` makes of a file of settings, or raise `PolicyError`. `what` names the file in messages."""
    try:
        if len(data := files.read(path, max_size + 1)) > max_size:
            raise ParseError(None, f"{what} is larger than {format_size(max_size)}. Is this the right file?")
        return read(parse_document(decode_text(data), ValueCounter(_MAX_SETTINGS)))
    except ParseError as mistake:
        raise PolicyError([Problem(str(path), mistake.line, str(mistake))]) from None
    except OSError as error:
        if if_missing is not None and isinstance(error, FileNotFoundError | NotADirectoryError):
            return if_missing
        raise PolicyError([Problem(str(path), None, f"cannot read {what}: {error.strerror}.")]) from None


def parse_document(text: str, counter: ValueCounter) -> Node:
    lines = text.split("\n")
    try:
        return _Builder(yaml.parse(text, SAFE_LOADER), lines, counter).document()
    except yaml.MarkedYAMLError as error:
        raise _explain(error, lines) from None
    except (yaml.YAMLError, UnicodeError) as error:
        raise ParseError(None, f"this is not YAML: {error}") from None


class _Builder:
    def __init__(self, events: Iterator[yaml.Event], lines: list[str], counter: ValueCounter) -> None:
        self._events = events
        self._lines = lines
        self._counter = counter
        self._anchors: dict[str, tuple[Node, int]] = {}

    def document(self) -> Node:
        documents = [
            self._node(next(self._events), 0) for event in self._events if isinstance(event, yaml.DocumentStartEvent)
        ]
        filled = [node for node in documents if node.value is not None]
        if len(filled) > 1:
            raise ParseError(filled[1].line, "a second document starts here. Remove the --- above, or use `include`.")
        return filled[0] if filled else Node(1, None)

    def _node(self, event: yaml.Event, depth: int) -> Node:
        assert isinstance(event, yaml.NodeEvent)
        assert event.start_mark
        line = event.start_mark.line + 1
        if isinstance(event, yaml.AliasEvent):
            return self._alias(event.anchor or "", line)
        if depth > _MAX_DEPTH:
            raise ParseError(line, "this is nested more deeply than any policy is. Check the brackets.")
        if (tag := getattr(event, "tag", None)) and tag not in _PLAIN_TAGS:
            raise ParseError(line, "YAML reads a leading ! as a tag. To forbid a host, list it under `deny_explicit`.")
        before = self._counter.count
        self._counter.add(1, line)
        if isinstance(event, yaml.ScalarEvent):
            node = Node(line, self._scalar(event, line), is_typed=tag in _TYPING_TAGS if tag else not event.style)
        elif isinstance(event, yaml.SequenceStartEvent):
            node = Node(line, list(self._children(depth)))
        else:
            node = Node(line, self._mapping(depth))
        if event.anchor:
            self._anchors[event.anchor] = (node, self._counter.count - before)
        return node

    def _alias(self, name: str, line: int) -> Node:
        if name not in self._anchors:
            raise ParseError(line, f"*{name} refers to no anchor above it. If it is a wildcard, put it in quotes.")
        node, size = self._anchors[name]
        self._counter.add(size, line)
        return Node(node.line, node.value, is_alias=True, is_typed=node.is_typed)

    def _scalar(self, event: yaml.ScalarEvent, line: int) -> str | None:
        if event.style:
            return event.value.strip()
        assert event.end_mark
        # An entry indented too far is, to YAML, more text of the value above: a deny would vanish.
        for number in range(line, min(event.end_mark.line + 1, len(self._lines))):
            if event.value and self._lines[number].lstrip().startswith("- "):
                raise ParseError(number + 1, "this entry is indented too far. Line it up with the rest of its list.")
        return None if event.value in _NULLS else event.value

    def _children(self, depth: int) -> Iterator[Node]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield self._node(event, depth + 1)

    def _mapping(self, depth: int) -> dict[str, MappingEntry]:
        entries: dict[str, MappingEntry] = {}
        children = self._children(depth)
        for key in children:
            if not isinstance(key.value, str):
                raise ParseError(key.line, 'a key must be a word. An IPv6 address needs quotes: "[2001:db8::1]:443".')
            name = key.value.lower()
            if name in entries:
                first = entries[name].line
                raise ParseError(key.line, f"{quoted(name)} is repeated; it is also on line {first}. Merge the two.")
            entries[name] = MappingEntry(key.line, next(children), key.value)
        if merge := entries.pop("<<", None):
            for base in merge.node.value if isinstance(merge.node.value, list) else [merge.node]:
                if not isinstance(base.value, dict):
                    raise ParseError(merge.line, "<< takes an alias of a mapping, as in <<: *defaults.")
                entries = base.value | entries
        return entries


def _explain(error: yaml.MarkedYAMLError, lines: list[str]) -> ParseError:
    marks = [mark for mark in (error.problem_mark, error.context_mark) if mark]
    numbers = [min(mark.line, len(lines) - 1) for mark in marks]
    if numbers and "escape" in (error.problem or ""):
        return ParseError(numbers[0] + 1, "this backslash starts no valid escape. Put the text in single quotes.")
    if numbers and "quoted scalar" in (error.context or ""):
        return ParseError(numbers[-1] + 1, "a quote opens here and is not closed properly. Close it.")
    for number in numbers:
        for pattern, cause in _LIKELY_CAUSES:
            if pattern.search(lines[number][:1000]):
                return ParseError(number + 1, cause)
    line = numbers[0] + 1 if numbers else None
    return ParseError(line, f"this is not valid YAML ({error.problem}). Check the indentation, quotes and brackets.")
