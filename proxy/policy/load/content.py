"""Readers for the keys that judge a request's content: `git`, `graphql`, `mcp`, `model` and `packages`."""

import re
from collections.abc import Callable, Mapping
from urllib.parse import unquote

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
from egressgate.proxy.policy.load.document import Node
from egressgate.proxy.policy.load.governance import read_parsed
from egressgate.proxy.policy.load.packages import read_packages
from egressgate.proxy.policy.load.problems import ParseError
from egressgate.proxy.policy.load.values import read_choice, read_list, read_mapping, read_switch
from egressgate.proxy.policy.packages import PackagesRule

_KINDS: tuple[type[ContentRule], ...] = (*CONTENT_RULES, PackagesRule)

_REPOSITORY_SEGMENT = re.compile(r"\*\*|(?!\.\.?\Z|.*\*\*)[^\s%:;?#,\\]+(?: +[^\s%:;?#,\\]+)*")
_REF_SEGMENT = re.compile(r"\*\*|(?!\.|.*\*\*|.*\.\.)[^\s~^:?\[\\]+")
_FIELD = re.compile(r"[\w*]+", re.ASCII)
_OWN_MUTATION = re.compile(r"\w+\.\w+", re.ASCII)
_NAME = re.compile(r"[^,\u2018\u2019\u201c\u201d]{1,1024}")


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
    return tuple(sorted({read_parsed(item, key, parse) for item in read_list(fields.get(key))}))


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
