"""Readers for the keys that judge a request's content: `git`, `graphql`, `mcp`, `model`, `packages` and `scan`."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from urllib.parse import unquote

from msgspec.structs import replace

from egressgate.proxy.common.units import parse_duration
from egressgate.proxy.policy import keys
from egressgate.proxy.policy.content_rules import (
    CONTENT_RULES,
    ContentRule,
    GitRule,
    GraphqlRule,
    McpRule,
    ModelApi,
    ModelRule,
    Names,
)
from egressgate.proxy.policy.destination import parse_url
from egressgate.proxy.policy.ecosystems import Ecosystem, parse_package_pattern
from egressgate.proxy.policy.keys import EXEMPTABLE
from egressgate.proxy.policy.load.document import Node
from egressgate.proxy.policy.load.problems import ParseError
from egressgate.proxy.policy.load.values import (
    missing_keys,
    read_choice,
    read_file_name,
    read_list,
    read_mapping,
    read_parsed,
    read_set,
    read_switch,
    read_text,
)
from egressgate.proxy.policy.packages import PackagesRule
from egressgate.proxy.policy.patterns import only_host
from egressgate.proxy.policy.rules import Rule
from egressgate.proxy.policy.terms import Scan, SecretKind

_TO_FILES = "credential_to_files"
_PLAIN_FOLDER = re.compile(r"(?:/(?!\.\.?/)(?:[\w.~@:+,=-]|%[0-9A-Fa-f]{2})+)*/", re.ASCII)
_EXAMPLE = "{ecosystem: pypi, index: https://index.pkg.example/simple/}"

_KINDS: tuple[type[ContentRule], ...] = (*CONTENT_RULES, PackagesRule)

_REPOSITORY_SEGMENT = re.compile(r"\*\*|(?!\.\.?\Z|.*\*\*)[^\s%:;?#,\\]+(?: +[^\s%:;?#,\\]+)*")
_REF_SEGMENT = re.compile(r"\*\*|(?!\.|.*\*\*|.*\.\.)[^\s~^:?\[\\]+")
_FIELD = re.compile(r"[\w*]+", re.ASCII)
_OWN_MUTATION = re.compile(r"\w+\.\w+", re.ASCII)
_NAME = re.compile(r"[^,\u2018\u2019\u201c\u201d]{1,1024}")


def read_packages(node: Node) -> PackagesRule:
    fields = read_mapping(node, "`packages`", keys.PACKAGES)
    if missing := missing_keys(fields, keys.PACKAGES):
        fix = f"Write it as {_EXAMPLE}, or let `egressgate allow --packages` write the rule."
        raise ParseError(node.line, f"`packages` needs `{missing[0]}`. {fix}")
    ecosystem = Ecosystem(read_choice(fields["ecosystem"], "ecosystem", keys.PACKAGES["ecosystem"].choices))

    def patterns(key: str) -> Names:
        return _names(fields, key, partial(parse_package_pattern, ecosystem))

    if "min_age" in fields and ecosystem is Ecosystem.GO:
        why = "a module's date is that of its commit, which its author can forge"
        raise ParseError(fields["min_age"].line, f"Go has no `min_age`: {why}. Use `names` and `advisories`.")
    rule = PackagesRule(
        ecosystem=ecosystem,
        index=_read_index(fields["index"]),
        names=patterns("names") if "names" in fields else ("*",),
        deny=patterns("deny"),
        min_age=read_parsed(fields["min_age"], "min_age", _parse_age) if "min_age" in fields else None,
        min_age_except=patterns("min_age_except"),
        advisories=read_advisories(fields.get("advisories")),
        audit="audit" in fields and read_switch(fields["audit"], "audit"),
    )
    if not rule.names:
        raise ParseError(fields["names"].line, "`names` is empty. List at least one, or remove the key to mean all.")
    if rule.min_age_except and rule.min_age is None:
        raise ParseError(fields["min_age_except"].line, "`min_age_except` is about `min_age`. Add one, or remove it.")
    if rule.audit and ecosystem is not Ecosystem.NPM:
        raise ParseError(fields["audit"].line, "`audit` allows `npm audit`, and so is for npm only. Remove it.")
    return rule


def read_advisories(node: Node | None) -> Names:
    return tuple(sorted({str(Path(read_file_name(item, "advisories"))) for item in read_list(node)}))


def _read_index(node: Node) -> str:
    """No error quotes the URL, since those that package managers keep often hold a password."""
    text = read_text(node, "index").removeprefix("sparse+")
    if re.match(r"[^/]*//[^/]*@", text):
        raise ParseError(node.line, "`index` has a login in it. Remove that, and give the rule a `credential`.")
    try:
        url = parse_url(text)
    except ValueError:
        raise ParseError(node.line, "`index` takes a whole URL, such as https://index.pkg.example/simple/.") from None
    if not _PLAIN_FOLDER.fullmatch(path := url.path.removesuffix("/") + "/"):
        raise ParseError(node.line, "`index` takes a plain path, with no query, wildcard or dot segment.")
    return f"{url.scheme}://{url.authority}{path}"


def _parse_age(text: str) -> float:
    """A bare number is refused, since package managers take one as days, as minutes or as seconds."""
    try:
        if text[-1].isalpha():
            return parse_duration(text)
    except ValueError:
        pass
    raise ValueError("write a time above zero with its unit, such as 3d or 12h. For no minimum, remove the key")


def place_credentials(rules: Sequence[Rule], fields: Mapping[str, Node]) -> list[Rule]:
    """Leave one entry's credential with its index's host alone, unless the entry says that its files need it too."""
    own, content = read_mapping(fields["packages"], "`packages`", keys.PACKAGES), rules[0].content
    assert isinstance(content, PackagesRule)
    if _TO_FILES in own and read_switch(own[_TO_FILES], _TO_FILES):
        if not rules[0].credential:
            raise ParseError(own[_TO_FILES].line, f"`{_TO_FILES}` is about the rule's `credential`. Add one.")
        return list(rules)
    index = content.index_url.destination
    placed = [
        rule
        if only_host(rule.host) == index.host and rule.fits(index.port)
        else replace(rule, credential=None, more_credentials=())
        for rule in rules
    ]
    if rules[0].credential and not any(rule.credential for rule in placed):
        fix = f"List it exactly, or set `{_TO_FILES}: true` under `packages`."
        raise ParseError(fields["credential"].line, f"this credential goes to {index}, the index's host. {fix}")
    return placed


def from_folder(rule: Rule, folder: Path) -> Rule:
    """Return an included file's rule, with its `advisories` starting at the main policy's folder."""
    if not (isinstance(content := rule.content, PackagesRule) and content.advisories):
        return rule
    return replace(rule, content=replace(content, advisories=tuple(str(folder / each) for each in content.advisories)))


def read_content(fields: Mapping[str, Node]) -> ContentRule | None:
    given = [kind for kind in _KINDS if kind.key in fields]
    if len(given) > 1:
        problem = f"a rule speaks one protocol, and this has both `{given[0].key}` and `{given[1].key}`"
        raise ParseError(fields[given[1].key].line, f"{problem}. Write a rule for each, with an `id` of its own.")
    if not given:
        return None
    kind, node = given[0], fields[given[0].key]
    if kind is PackagesRule:
        return read_packages(node)
    own = read_mapping(node, f"`{kind.key}`", keys.CONTENT[kind.key].inner)
    if kind is GitRule:
        return _read_git(node, own)
    if kind is ModelRule:
        return _read_model(node, own)
    if kind is GraphqlRule:
        return GraphqlRule(**{key: _names(own, key, _parse_own if key == "own" else _parse_field) for key in own})
    return McpRule(**{key: _names(own, key, _parse_name) for key in own})


def _read_git(node: Node, fields: Mapping[str, Node]) -> GitRule:
    rule = GitRule(
        repos=_names(fields, "repos", _parse_repository),
        push=_names(fields, "push", _parse_ref),
        delete="delete" in fields and read_switch(fields["delete"], "delete"),
        push_options=_names(fields, "push_options", _parse_name),
    )
    if not rule.repos:
        raise ParseError(node.line, '`git` needs `repos`, such as repos: [acme/app], or ["**"] for all.')
    if (rule.delete or rule.push_options) and not rule.push:
        raise ParseError(node.line, "`delete` and `push_options` are about the refs in `push`. List some.")
    return rule


def _read_model(node: Node, fields: Mapping[str, Node]) -> ModelRule:
    if "api" not in fields:
        raise ParseError(node.line, "`model` needs `api`. Write `anthropic`, or `openai` for the servers that copy it.")
    if not (models := _names(fields, "models", _parse_name)):
        raise ParseError(node.line, '`model` needs `models`, such as models: ["small-*"], or ["*"] for all.')
    api = ModelApi(read_choice(fields["api"], "api", keys.MODEL["api"].choices))
    shared_ids = "shared_ids" in fields and read_switch(fields["shared_ids"], "shared_ids")
    return ModelRule(api, models, _names(fields, "hosted_tools", _parse_name), shared_ids)


def _names(fields: Mapping[str, Node], key: str, parse: Callable[[str], str]) -> Names:
    return read_set(fields.get(key), key, parse)


def _parse_repository(text: str) -> str:
    path = unquote(text).strip("/").removesuffix(".git")
    if not (path.isprintable() and all(map(_REPOSITORY_SEGMENT.fullmatch, path.split("/")))):
        raise ValueError('write its path on the host, such as acme/app or "acme/*", and not a URL')
    return path


def _parse_ref(text: str) -> str:
    if not text.startswith("refs/") or "," in text or not all(map(_REF_SEGMENT.fullmatch, text.split("/"))):
        raise ValueError('write one whole ref, such as refs/heads/main or "refs/heads/agent/**"')
    return text


def _parse_field(text: str) -> str:
    if not _FIELD.fullmatch(text):
        raise ValueError('write the name of one field, such as createPullRequest, or "*" for all')
    return text


def _parse_own(text: str) -> str:
    if not _OWN_MUTATION.fullmatch(text):
        raise ValueError("write a mutation and the argument that holds the id, such as addComment.subjectId")
    return text


def _parse_name(text: str) -> str:
    if not (_NAME.fullmatch(text) and text.isprintable()):
        raise ValueError('write one name, in which * stands for anything. For several, write ["a", "b"]')
    return text


def read_scan(fields: Mapping[str, Node]) -> Scan | None:
    if "scan" not in fields:
        if "scan_except" in fields:
            message = "`scan_except` needs `scan: secrets` or `scan: redact`. Add one, or remove it."
            raise ParseError(fields["scan_except"].line, message)
        return None
    action = read_choice(fields["scan"], "scan", keys.CONTENT["scan"].choices)
    exempt = {read_choice(item, "scan_except", EXEMPTABLE) for item in read_list(fields.get("scan_except"))}
    return Scan(tuple(sorted(map(SecretKind, exempt))), redacts=action == "redact")
