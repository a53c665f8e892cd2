"""Reading a rule's `packages`, and choosing which of its hosts get its credential."""

import re
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from egressgate.proxy.common.units import parse_duration
from egressgate.proxy.policy import keys
from egressgate.proxy.policy.content_rules import Names
from egressgate.proxy.policy.ecosystems import Ecosystem, parse_package_pattern
from egressgate.proxy.policy.load.document import Node
from egressgate.proxy.policy.load.governance import read_parsed
from egressgate.proxy.policy.load.problems import ParseError
from egressgate.proxy.policy.load.values import (
    missing_keys,
    read_choice,
    read_file_name,
    read_list,
    read_mapping,
    read_switch,
    read_text,
)
from egressgate.proxy.policy.packages import PackagesRule
from egressgate.proxy.policy.patterns import only_host
from egressgate.proxy.policy.rules import Rule
from egressgate.proxy.policy.targets import parse_url

_TO_FILES = "credential_to_files"
_PLAIN_FOLDER = re.compile(r"(?:/(?!\.\.?/)(?:[\w.~@:+,=-]|%[0-9A-Fa-f]{2})+)*/", re.ASCII)
_EXAMPLE = "{ecosystem: pypi, index: https://index.pkg.example/simple/}"


def read_packages(node: Node) -> PackagesRule:
    fields = read_mapping(node, "`packages`", keys.PACKAGES)
    if missing := missing_keys(fields, keys.PACKAGES):
        fix = f"Write it as {_EXAMPLE}, or let `egressgate allow --packages` write the rule."
        raise ParseError(node.line, f"`packages` needs `{missing[0]}`. {fix}")
    ecosystem = Ecosystem(read_choice(fields["ecosystem"], "ecosystem", keys.PACKAGES["ecosystem"].choices))

    def patterns(key: str) -> Names:
        parse = partial(parse_package_pattern, ecosystem)
        return tuple(sorted({read_parsed(item, key, parse) for item in read_list(fields.get(key))}))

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
