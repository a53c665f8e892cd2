"""Reading harden-runner's endpoints from a GitHub workflow or a composite action.

An expression is replaced by its value if the file itself gives one. Any other is named as dropped.
"""

import re
from collections import defaultdict
from collections.abc import Iterator

import yaml
from msgspec.structs import replace

from egressgate.proxy.policy.agents import parse_agent
from egressgate.proxy.policy.load.document import ValueCounter
from egressgate.proxy.policy.load.files import MAX_VALUES
from egressgate.review.draft import Note
from egressgate.review.imports.translate import ImportedEntry, ImportedRule, unless_a_word

type _Variables = dict[str, yaml.Node]
"""The values that an expression can name, under names such as env.hosts."""

_LISTS = ("allowed-endpoints", "denied-endpoints")
_EXPRESSION = re.compile(r"\$?\{\{(.*?)(?:\}\}|\Z)", re.DOTALL)
_WORD = re.compile(rf"(?:{_EXPRESSION.pattern}|\S)+", re.DOTALL)


def read_workflow(text: str) -> Iterator[ImportedEntry]:
    """Read a workflow's endpoints. Jobs with different lists become agents, since one list for all would widen each."""
    lists: defaultdict[str, list[ImportedRule]] = defaultdict(list)
    for job, entry in _Workflow(text).entries():
        if not isinstance(entry, ImportedRule):
            yield entry
        else:
            lists[job].append(entry)
    differ = len({frozenset((rule.text, rule.deny) for rule in rules) for rules in lists.values()}) > 1
    for job, rules in lists.items():
        try:
            agent = parse_agent(job) if differ else None
        except ValueError as error:
            yield Note(f"job {job}", f"dropped: {error}")
            continue
        if agent:
            yield Note(f"job {job}", "narrowed to the agent of that name, since the jobs' lists differ")
        yield from (replace(rule, agent=agent) for rule in rules)


class _Workflow:
    def __init__(self, text: str) -> None:
        self._root, self._lines = yaml.compose(text, yaml.SafeLoader), text.split("\n")
        self._counter = ValueCounter(MAX_VALUES)

    def entries(self) -> Iterator[tuple[str, ImportedEntry]]:
        """Yield each entry with its job, which is empty outside any job."""
        called = _child(_child(self._root, "on"), "workflow_call")
        inputs = [*_pairs(_child(self._root, "inputs")), *_pairs(_child(called, "inputs"))]
        defaults = {f"inputs.{name.lower()}": node for name, each in inputs if (node := _child(each, "default"))}
        for path, node, variables in self._walk(self._root, (), defaults):
            *parents, key = path
            job, line = path[1] if path[0] == "jobs" and parents else "", f"line {node.start_mark.line + 1}"
            is_input = parents[-1:] in ([], ["with"])
            if key in _LISTS and is_input:
                yield from ((job, entry) for entry in self._endpoints(node, variables, deny=key != _LISTS[0]))
            elif key in _LISTS and parents[-1] not in ("inputs", "env"):
                yield job, Note(f"{line}, {key}", "dropped: it is not under a step's `with`")
            elif key == "egress-policy" and is_input and node.value == "audit":
                yield job, Note(line, "narrowed: `egress-policy: audit` lets unlisted hosts through, and this does not")
            elif key == "policy" and parents[-1:] == ["with"]:
                yield job, Note(f"{line}, policy", "dropped: the hosts of a stored policy are not in this file")

    def _walk(
        self, node: yaml.Node | None, path: tuple[str, ...], variables: _Variables
    ) -> Iterator[tuple[tuple[str, ...], yaml.Node, _Variables]]:
        """Yield the value of every key, with the keys that lead to it and the variables that hold there."""
        self._counter.add(1, node.start_mark.line + 1 if node else 1)
        for item in node.value if isinstance(node, yaml.SequenceNode) else ():
            yield from self._walk(item, path, variables)
        variables = variables | {f"env.{name.lower()}": value for name, value in _pairs(_child(node, "env"))}
        for key, value in _pairs(node):
            inner = path if key == "<<" else (*path, key)
            if key != "<<":
                yield inner, value, variables
            yield from self._walk(value, inner, variables)

    def _endpoints(self, node: yaml.Node, variables: _Variables, *, deny: bool) -> Iterator[ImportedEntry]:
        for number, word in self._words(node, variables):
            rule = ImportedRule(word, f"line {number}", deny=deny)
            if deny or not _EXPRESSION.search(word):
                yield unless_a_word(rule)
            else:
                yield Note(str(rule), "dropped: the file does not give this expression's value. Add its hosts by hand")

    def _words(self, node: yaml.Node, variables: _Variables) -> Iterator[tuple[int, str]]:
        """Yield each word of a value with its line number, and with the expressions that are known replaced."""
        if not isinstance(node, yaml.ScalarNode):
            for item in node.value if isinstance(node, yaml.SequenceNode) else ():
                yield from self._words(item, variables)
            if isinstance(node, yaml.MappingNode):
                yield node.start_mark.line + 1, "{...}"
            return

        def value_of(expression: re.Match[str]) -> str:
            if (name := expression[1].strip().lower()) not in variables:
                return expression[0]
            others = {key: value for key, value in variables.items() if key != name}
            return " ".join(word for _, word in self._words(variables[name], others)) or expression[0]

        first, text = self._source(node)
        for written in _WORD.finditer(text):
            self._counter.add(1, number := first + text.count("\n", 0, written.start()))
            yield from ((number, word[0]) for word in _WORD.finditer(_EXPRESSION.sub(value_of, written[0])))

    def _source(self, node: yaml.ScalarNode) -> tuple[int, str]:
        """Return a value's first line number, and its text without comments. YAML would fold those into the value."""
        first, end = node.start_mark.line + 1, node.end_mark
        if node.style not in (">", "|"):
            return first, re.sub(r"#.*", "", node.value)
        lines = self._lines[first : end.line + bool(self._lines[end.line][: end.column].strip())]
        return first + 1, re.sub(r"#.*", "", "\n".join(lines))


def _pairs(node: yaml.Node | None) -> list[tuple[str, yaml.Node]]:
    return [(str(key.value), value) for key, value in node.value] if isinstance(node, yaml.MappingNode) else []


def _child(node: yaml.Node | None, key: str) -> yaml.Node | None:
    return dict(_pairs(node)).get(key)
