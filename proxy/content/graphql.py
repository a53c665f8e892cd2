"""GraphQL: the root fields of every operation that a request carries.

The client chooses aliases and operation names, so they prove nothing. Each operation in a document is judged, whichever
of them `operationName` picks.
"""

import hashlib
import re
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, unquote_plus

from graphql import GraphQLError, Source, TokenKind
from graphql.language import ast
from graphql.language.parser import Parser

from egressgate.proxy.content import strict_json
from egressgate.proxy.content.errors import TooLarge, Unreadable
from egressgate.proxy.policy.operations import Operation, OperationKind

MAX_BATCH = 100
MAX_TEXT = 2**20
MAX_TOKENS = 50_000
MAX_DEPTH = 100
_REMEMBERED_TEXT = 2**14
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


class GraphqlRequest(NamedTuple):
    operations: list[Operation]
    batch: int | None = None
    """How many requests it holds, if it is a list of them."""


def read_get(query_string: str) -> GraphqlRequest:
    try:
        query_string.encode("ascii")
        pairs = parse_qsl(query_string, keep_blank_values=True, strict_parsing=True, errors="strict")
    except ValueError:
        raise Unreadable("its query string is not valid") from None
    if ";" in query_string or len(given := dict(pairs)) != len(pairs):  # Some servers split at a semicolon too.
        raise Unreadable("its query string repeats a parameter, or has a semicolon")
    extensions = strict_json.load(given["extensions"].encode()) if given.get("extensions") else None
    operations = _operations_of([given | {"extensions": extensions}])
    if any(operation.kind is not OperationKind.QUERY for operation in operations):
        raise Unreadable("a GET may hold only queries")
    return GraphqlRequest(operations)


def read_post(query_string: str, body: bytes) -> GraphqlRequest:
    names = (unquote_plus(each.partition("=")[0]) for each in re.split("[&;]", query_string))
    if any(map(_NAMES_AN_OPERATION.search, names)):
        raise Unreadable("it has parameters in both its URL and its body")
    if not isinstance(value := strict_json.load(body), list):
        return GraphqlRequest(_operations_of([value]))
    if not 0 < len(value) <= MAX_BATCH:
        raise TooLarge(f"a batch holds from 1 to {MAX_BATCH} requests")
    return GraphqlRequest(_operations_of(value), len(value))


def _operations_of(requests: list[Any]) -> list[Operation]:
    texts = {_text_of(request): None for request in requests}
    if sum(map(len, texts)) > MAX_TEXT:
        raise TooLarge(f"its queries are over {MAX_TEXT:,} characters")
    operations: dict[Operation, None] = {}
    tokens = 0
    for text in texts:
        found, count = (_remembered if len(text) <= _REMEMBERED_TEXT else _read_document)(text)
        operations |= dict.fromkeys(found)
        if (tokens := tokens + count) > MAX_TOKENS:
            raise _too_many_tokens()
    return list(operations)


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


def _read_document(text: str) -> tuple[tuple[Operation, ...], int]:
    """Return a document's operations, and how many tokens it has."""
    if _UNCLEAR.search(text):
        raise Unreadable("its query has a control character or an unusual line break")
    parser = _BoundedParser(Source(text), no_location=True, max_tokens=2 * MAX_TOKENS)
    try:
        definitions = parser.parse_document().definitions
    except GraphQLError:
        raise Unreadable("its query is not valid GraphQL") from None
    fragments = {each.name.value: each for each in definitions if isinstance(each, ast.FragmentDefinitionNode)}
    operations = [each for each in definitions if isinstance(each, ast.OperationDefinitionNode)]
    if not operations or len(operations) + len(fragments) != len(definitions):
        raise Unreadable("its query must hold only operations, and fragments with different names")
    found = []
    for kind in dict.fromkeys(each.operation for each in operations):
        roots = [each.selection_set for each in operations if each.operation is kind]
        found += [Operation(OperationKind(kind.value), name) for name in _root_fields(roots, fragments)]
    return tuple(dict.fromkeys(found)), parser.tokens


_remembered = lru_cache(maxsize=512)(_read_document)
"""Programs send the same few documents again and again, with other variables."""


def _root_fields(
    roots: list[ast.SelectionSetNode], fragments: Mapping[str, ast.FragmentDefinitionNode]
) -> Iterator[str]:
    """Each fragment is entered once, so neither a cycle nor a fan of spreads costs more than its text."""
    pending, entered = [selection for root in roots for selection in root.selections], set()
    for selection in pending:
        if isinstance(selection, ast.FieldNode):
            if selection.name.value != "__typename":  # Clients add this by themselves, and it does nothing.
                yield strict_json.checked_text(selection.name.value, "a field's name")
        elif isinstance(selection, ast.InlineFragmentNode):
            pending += selection.selection_set.selections
        elif isinstance(selection, ast.FragmentSpreadNode) and (name := selection.name.value) not in entered:
            if name not in fragments:
                raise Unreadable("its query uses a fragment that it does not define")
            entered.add(name)
            pending += fragments[name].selection_set.selections


class _BoundedParser(Parser):
    tokens = _depth = 0

    def advance_lexer(self) -> None:
        super().advance_lexer()
        self.tokens += 1
        self._depth += _NESTING.get(self._lexer.token.kind, 0)
        if self.tokens > MAX_TOKENS:
            raise _too_many_tokens()
        if self._depth > MAX_DEPTH:
            raise TooLarge(f"its query is nested more than {MAX_DEPTH} deep")


def _too_many_tokens() -> TooLarge:
    return TooLarge(f"its queries have over {MAX_TOKENS:,} tokens")
