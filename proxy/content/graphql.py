"""GraphQL: the root fields of every operation that a request carries.

The client chooses aliases and operation names, so they prove nothing. Each operation in a document is judged, whichever
of them `operationName` picks.

An id counts as an agent's own only if it is at `createThing { thing { id } }` in the answer to a lone operation with no
alias. Otherwise the client could have text of its choice, such as a title, returned under those keys.
"""

import hashlib
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from itertools import filterfalse, islice
from typing import Any
from urllib.parse import parse_qsl, unquote_plus

from graphql import GraphQLError, Source, TokenKind
from graphql.language import ast
from graphql.language.parser import Parser
from msgspec import Struct
from msgspec.structs import replace

from egressgate.proxy.content import strict_json
from egressgate.proxy.content.errors import ContentTooLarge, Unreadable
from egressgate.proxy.policy.content_rules import GraphqlRule
from egressgate.proxy.policy.operations import Operation, OperationKind

MAX_BATCH = 100
MAX_TEXT = 2**20
MAX_TOKENS = 50_000
MAX_DEPTH = 100
_REMEMBERED_TEXT = 2**13
_PARAMETERS = frozenset(("query", "operationName", "variables", "extensions"))
_NAMES_AN_OPERATION = re.compile(r"query|operation|variables|extensions|document|hash|json|id\b", re.IGNORECASE)
# Parsers disagree on whether these end a comment.
_UNCLEAR = re.compile("\r(?!\n)|[\x00-\x08\x0b\x0c\x0e-\x1f\x85\u2028\u2029]")
_NESTING = {
    **dict.fromkeys((TokenKind.BRACE_L, TokenKind.BRACKET_L, TokenKind.PAREN_L), 1),
    **dict.fromkeys((TokenKind.BRACE_R, TokenKind.BRACKET_R, TokenKind.PAREN_R), -1),
}


class NoText(Unreadable):
    """The request gives only the hash of a persisted query. Told that it is unknown, clients send its text."""


class _Variable(Struct, frozen=True):
    name: str


type _Value = str | _Variable | Mapping[str, _Value] | None
"""An argument as a document gives it. None stands for whatever is neither text nor an object."""


class Mutation(Struct, frozen=True):
    """One root field of a mutation."""

    name: str
    arguments: Mapping[str, _Value]
    variables: object = None

    def id_in(self, argument: str) -> str | None:
        """Return the text of an argument, which may be inside `input`. It must be given once, and in so many words."""
        with suppress(Unreadable):
            inner = self._member(self.arguments, "input")
            match [self._member(self.arguments, argument), None if inner is None else self._member(inner, argument)]:
                case [str(found), None] | [None, str(found)]:
                    return found
        return None

    def _member(self, parent: object, key: str) -> object:
        members = strict_json.checked_object(parent, "an argument", frozenset([key]))
        if isinstance(value := members.get(key), _Variable):
            value = self._member(self.variables, value.name)
        if value is None and key in members:
            raise Unreadable("an argument has no plain value")
        return value


class GraphqlRequest(Struct, frozen=True):
    operations: list[Operation]
    fields: frozenset[str]
    """The names of its fields at every depth."""
    mutations: list[Mutation]
    """This is empty if there are too many to look at one by one."""
    creations: list[str]
    """The mutations whose answers give the id of something new."""
    batch: int | None = None
    """How many requests it holds, if it is a list of them."""

    def denied_fields(self, rule: GraphqlRule) -> list[Operation]:
        """Return the fields that the rule denies. The rest are too many to be put on record as operations."""
        fields = (Operation(OperationKind.FIELD, name) for name in sorted(self.fields if rule.deny else ()))
        return list(islice(filterfalse(rule.allows, fields), MAX_BATCH))

    def subjects(self, rule: GraphqlRule) -> dict[Operation, set[str]]:
        """Return the ids that each mutation under `own` would change, if every use of it names one."""
        found = {}
        for name in dict.fromkeys(each.name for each in self.mutations):
            for argument in rule.id_arguments(name):
                ids = [each.id_in(argument) for each in self.mutations if each.name == name]
                if all(ids):
                    found[Operation(OperationKind.OWN_MUTATION, f"{name}.{argument}")] = set(filter(None, ids))
        return found

    def operations_with(self, own: Iterable[Operation]) -> list[Operation]:
        """Return its operations, with each of these own mutations in the place of the plain one."""
        narrower = {Operation(OperationKind.MUTATION, each.name.partition(".")[0]): each for each in own}
        return [narrower.get(each, each) for each in self.operations]

    def created_ids(self, answer: bytes) -> list[str]:
        ids = []
        with suppress(Unreadable):
            value = strict_json.load(answer)
            for name in self.creations:
                thing = name.removeprefix("create")
                with suppress(LookupError, TypeError):
                    ids.append(value["data"][name][thing[0].lower() + thing[1:]]["id"])
        return [each for each in ids if isinstance(each, str)]


class _Document(Struct, frozen=True):
    operations: tuple[Operation, ...]
    fields: frozenset[str]
    mutations: tuple[Mutation, ...]
    is_plain: bool
    """Whether it has one operation and no alias, so that the keys of its answer are the names of fields."""
    tokens: int


def read_get(query_string: str) -> GraphqlRequest:
    try:
        query_string.encode("ascii")
        pairs = parse_qsl(query_string, keep_blank_values=True, strict_parsing=True, errors="strict")
    except ValueError:
        raise Unreadable("its query string is not valid") from None
    if ";" in query_string or len(given := dict(pairs)) != len(pairs):  # Some servers split at a semicolon too.
        raise Unreadable("its query string repeats a parameter, or has a semicolon")
    extensions = strict_json.load(given["extensions"].encode()) if given.get("extensions") else None
    request = _read_requests([given | {"extensions": extensions}])
    if any(operation.kind is not OperationKind.QUERY for operation in request.operations):
        raise Unreadable("a GET may hold only queries")
    return request


def read_post(query_string: str, body: bytes) -> GraphqlRequest:
    names = (unquote_plus(each.partition("=")[0]) for each in re.split("[&;]", query_string))
    if any(map(_NAMES_AN_OPERATION.search, names)):
        raise Unreadable("it has parameters in both its URL and its body")
    if not isinstance(value := strict_json.load(body), list):
        return _read_requests([value])
    if not 0 < len(value) <= MAX_BATCH:
        raise ContentTooLarge(f"a batch holds from 1 to {MAX_BATCH} requests")
    return replace(_read_requests(value), creations=[], batch=len(value))


def _read_requests(requests: list[Any]) -> GraphqlRequest:
    texts = list(map(_text_of, requests))
    if sum(map(len, set(texts))) > MAX_TEXT:
        raise ContentTooLarge(f"its queries are over {MAX_TEXT:,} characters")
    documents: dict[str, _Document] = {}
    tokens = 0
    for text in dict.fromkeys(texts):
        documents[text] = (_remembered if len(text) <= _REMEMBERED_TEXT else _read_document)(text)
        if (tokens := tokens + documents[text].tokens) > MAX_TOKENS:
            raise _too_many_tokens()
    operations = list(dict.fromkeys(operation for each in documents.values() for operation in each.operations))
    fields = frozenset[str]().union(*(each.fields for each in documents.values()))
    mutations = []
    if sum(len(documents[text].mutations) for text in texts) <= MAX_BATCH:
        for text, request in zip(texts, requests, strict=True):
            mutations += [replace(each, variables=request.get("variables")) for each in documents[text].mutations]
    is_plain = all(each.is_plain for each in documents.values())
    creations = [each.name for each in mutations if is_plain and each.name.startswith("create")]
    return GraphqlRequest(operations, fields, mutations, creations)


def _text_of(request: object) -> str:
    if not isinstance(request, dict) or request.keys() - _PARAMETERS:  # Another key may name a stored document.
        raise Unreadable("a request is an object with only `query`, `operationName`, `variables` and `extensions`")
    text, extensions = request.get("query"), request.get("extensions")
    extensions = strict_json.checked_object(
        {} if extensions is None else extensions, "`extensions`", frozenset(["persistedQuery"])
    )
    if "persistedQuery" in extensions:
        if not text:
            raise NoText("it names a persisted query, and does not give its text")
        stored = strict_json.checked_object(extensions["persistedQuery"], "`persistedQuery`", frozenset(["sha256Hash"]))
        if stored.get("sha256Hash") != hashlib.sha256(str(text).encode()).hexdigest():
            raise Unreadable("the hash of its persisted query is not that of its text")
    if not isinstance(text, str):
        raise Unreadable("it has no `query`")
    return text


def _read_document(text: str) -> _Document:
    if _UNCLEAR.search(text):
        raise Unreadable("its query has a control character or an unusual line break")
    parser = _BoundedParser(text)
    try:
        definitions = parser.parse_document().definitions
    except GraphQLError:
        raise Unreadable("its query is not valid GraphQL") from None
    fragments = {each.name.value: each for each in definitions if isinstance(each, ast.FragmentDefinitionNode)}
    operations = [each for each in definitions if isinstance(each, ast.OperationDefinitionNode)]
    if not operations or len(operations) + len(fragments) != len(definitions):
        raise Unreadable("its query must hold only operations, and fragments with different names")
    found, mutations = [], []
    for kind in dict.fromkeys(each.operation for each in operations):
        roots = [each.selection_set for each in operations if each.operation is kind]
        for field in _root_fields(roots, fragments):
            name = strict_json.checked_text(field.name.value, "a field's name")
            found.append(Operation(OperationKind(kind.value), name))
            if kind is ast.OperationType.MUTATION:
                mutations.append(Mutation(name, _members(field.arguments or ())))
    is_plain = len(operations) == 1 and not parser.has_alias
    return _Document(tuple(dict.fromkeys(found)), frozenset(parser.fields), tuple(mutations), is_plain, parser.tokens)


_remembered = lru_cache(maxsize=64)(_read_document)
"""Programs send the same documents again and again, with other variables. No account counts these, so few are kept."""


def _root_fields(
    roots: list[ast.SelectionSetNode], fragments: Mapping[str, ast.FragmentDefinitionNode]
) -> Iterator[ast.FieldNode]:
    """Each fragment is entered once, so neither a cycle nor a fan of spreads costs more than its text."""
    pending, entered = [selection for root in roots for selection in root.selections], set()
    for selection in pending:
        if isinstance(selection, ast.FieldNode):
            if selection.name.value != "__typename":  # Clients add this by themselves, and it does nothing.
                yield selection
        elif isinstance(selection, ast.InlineFragmentNode):
            pending += selection.selection_set.selections
        elif isinstance(selection, ast.FragmentSpreadNode) and (name := selection.name.value) not in entered:
            if name not in fragments:
                raise Unreadable("its query uses a fragment that it does not define")
            entered.add(name)
            pending += fragments[name].selection_set.selections


def _members(nodes: Iterable[ast.ArgumentNode | ast.ObjectFieldNode]) -> dict[str, _Value]:
    """Servers differ on which of two members with one name counts, so such a name gets no value."""
    members: dict[str, _Value] = {}
    for node in nodes:
        members[node.name.value] = None if node.name.value in members else _value_of(node.value)
    return members


def _value_of(node: ast.ValueNode) -> _Value:
    match node:
        case ast.StringValueNode(block=False):
            return node.value
        case ast.VariableNode():
            return _Variable(node.name.value)
        case ast.ObjectValueNode():
            return _members(node.fields)
    return None


class _BoundedParser(Parser):
    def __init__(self, text: str) -> None:
        super().__init__(Source(text), no_location=True, max_tokens=2 * MAX_TOKENS)
        self.tokens = self._depth = 0
        self.fields: set[str] = set()
        self.has_alias = False

    def parse_field(self) -> ast.FieldNode:
        field = super().parse_field()
        self.fields.add(field.name.value)
        self.has_alias |= field.alias is not None
        return field

    def advance_lexer(self) -> None:
        super().advance_lexer()
        self.tokens += 1
        self._depth += _NESTING.get(self._lexer.token.kind, 0)
        if self.tokens > MAX_TOKENS:
            raise _too_many_tokens()
        if self._depth > MAX_DEPTH:
            raise ContentTooLarge(f"its query is nested more than {MAX_DEPTH} deep")


def _too_many_tokens() -> ContentTooLarge:
    return ContentTooLarge(f"its queries have over {MAX_TOKENS:,} tokens")
