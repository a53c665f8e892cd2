"""Finite lists of texts, requests and addresses that stand for all of them.

Two values that the same patterns match are judged alike, so one of each such kind is enough.
"""

import itertools
import math
import string
from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, reduce
from ipaddress import IPv4Address, IPv6Address
from urllib.parse import quote, unquote

from egressgate.proxy.policy.addresses import SPECIAL_RANGES, Network, address_forms
from egressgate.proxy.policy.content_rules import ContentRule, path_pattern
from egressgate.proxy.policy.destination import Address
from egressgate.proxy.policy.operations import Operation, OperationKind
from egressgate.proxy.policy.request_rules import HttpRequest, RequestPattern, fits_segment, split_again

_MOST_STATES = 20_000
_MOST_STEPS = 10_000_000
_METHODS = ("GET", "POST", "PUT", "DELETE", "PATCH")
_AMBIGUOUS = HttpRequest("GET", "/x/../x")

type Word = tuple[str, ...]
type MatchState = frozenset[tuple[int, int]]


class TooIntricate(Exception):
    """The patterns overlap in more ways than can be tried."""


def calls_for(patterns: Iterable[RequestPattern]) -> list[HttpRequest]:
    patterns = tuple(patterns)
    named = {method for pattern in patterns for method in pattern.methods}
    other = next(method for method in itertools.chain(_METHODS, _made_up("X")) if method not in named)
    paths = _paths(frozenset(form.segments for pattern in patterns for form in (pattern, *pattern.decoded())))
    return [*(HttpRequest(method, path) for path in paths for method in (*sorted(named), other)), _AMBIGUOUS]


def operations_for(rules: Iterable[ContentRule]) -> list[Operation]:
    """Return an operation of each kind that the rules' lists could tell from another."""
    rules = tuple(rules)
    operations = []
    for kind in dict.fromkeys(kind for rule in rules for kind in rule.lists):
        globs = frozenset(glob for rule in rules for glob in rule.listed(kind))
        if kind in (OperationKind.FETCH, OperationKind.PUSH, OperationKind.DELETE):
            paths = _paths(frozenset(path_pattern(glob).segments for glob in (*globs, "refs/**")))
            names = [unquote(path[1:]) for path in paths if "" not in path[1:].split("/")]
            names = [name for name in names if name.startswith("refs/") or kind is OperationKind.FETCH]
        else:
            names = texts_for(globs)
        operations += [Operation(kind, name) for name in names]
    return operations


def unused(stem: str, is_used: Callable[[str], bool]) -> str:
    return next(itertools.filterfalse(is_used, _made_up(stem)))


class Addresses:
    """One for each stretch between the edges of some networks."""

    def __init__(self, networks: Iterable[Network]) -> None:
        edges: dict[int, set[int]] = {4: set(), 6: set()}
        for network in (*networks, *SPECIAL_RANGES):
            edges[network.version] |= {int(network.network_address), int(network.broadcast_address) + 1}
        edges[6] |= {0xFFFF << 32, 1 << 48}  # IPv4 inside IPv6, which is normalised away.
        old = [IPv4Address(edge) for edge in sorted(edges[4]) if edge < 2**32]
        new = {IPv6Address(edge) for edge in edges[6] if edge < 2**128}
        inner = {max(int(address) - back, 0) for address in old for back in (0, 1)}
        new |= {
            _embed(outer, bits) for outer in new if len(address_forms(outer)) > 1 or not int(outer) for bits in inner
        }
        self._by_version: dict[int, Sequence[Address]] = {4: old, 6: sorted(a for a in new if not a.ipv4_mapped)}

    def __iter__(self) -> Iterator[Address]:
        return itertools.chain(*self._by_version.values())

    def within(self, network: Network) -> Sequence[Address]:
        some = self._by_version[network.version]
        first, last = int(network.network_address), int(network.broadcast_address)
        return some[bisect_left(some, first, key=int) : bisect_right(some, last, key=int)]


def _embed(outer: IPv6Address, bits: int) -> IPv6Address:
    shift = 80 if outer.sixtofour else 0
    return IPv6Address(int(outer) & ~(0xFFFFFFFF << shift) | (bits ^ 0xFFFFFFFF if outer.teredo else bits) << shift)


def _made_up(stem: str) -> Iterator[str]:
    return (stem + "X" * count if stem.isupper() else stem + "x" * count for count in itertools.count())


@cache
def texts_for(globs: frozenset[str], may_start: Callable[[str], bool] = bool) -> list[str]:
    """Return the shortest text for each set of the globs that a text can match."""
    letters = set("".join(globs)) - {"*"}
    spare = [letter for letter in "z" + string.ascii_letters + string.digits if letter not in letters][:1]
    words = _kinds([tuple(glob) for glob in sorted(globs)], "*", [*spare, *sorted(letters)], str.__eq__, may_start)
    return ["".join(word) for word in words]


@cache
def _paths(patterns: frozenset[Word]) -> list[str]:
    globs = frozenset(segment for pattern in patterns for segment in pattern if segment != "**")
    texts = texts_for(frozenset(split_again((*globs, ".", ".."))))
    plain = [*(text for text in texts if text not in (".", "..")), ""]
    with_slashes = sorted({segment for glob in globs if "/" in glob for segment in _segments_like(glob, plain)})
    words = _kinds(sorted(patterns), "**", [*plain, *with_slashes], fits_segment, lambda _: True)
    return ["".join(f"/{quote(segment, safe='@:')}" for segment in word) for word in words]


def _segments_like(glob: str, plain: Sequence[str]) -> Iterator[str]:
    """Return a segment of each kind that fits a glob with slashes, which a rule writes as %2F."""
    choices = [[text for text in plain if fits_segment(text, part)] for part in glob.split("/")]
    if math.prod(map(len, choices)) > _MOST_STATES:
        raise TooIntricate
    return map("/".join, itertools.product(*choices))


def _kinds(
    patterns: Sequence[Word],
    many: str,
    alphabet: Sequence[str],
    fits: Callable[[str, str], bool],
    may_start: Callable[[str], bool],
) -> list[Word]:
    """The shortest word for each set of patterns that a word can match, found by running them all at once.

    A symbol with slashes is read both as one symbol and as several, as origins do, so each word has two states.
    """

    def settled(places: Iterable[tuple[int, int]]) -> MatchState:
        state = set()
        for number, at in places:
            state.add((number, at))
            while patterns[number][at : at + 1] == (many,):
                state.add((number, at := at + 1))
        return frozenset(state)

    def after(state: MatchState, symbol: str) -> MatchState:
        wanted = ((number, at, patterns[number][at]) for number, at in state if at < len(patterns[number]))
        return settled((n, at + (each != many)) for n, at, each in wanted if each == many or fits(symbol, each))

    def after_both(whole: MatchState, split: MatchState, symbol: str) -> tuple[MatchState, MatchState]:
        state = after(whole, symbol)
        return state, state if whole == split and "/" not in symbol else reduce(after, symbol.split("/"), split)

    def matched(state: MatchState) -> frozenset[int]:
        return frozenset(number for number, at in state if at == len(patterns[number]))

    found: dict[tuple[frozenset[int], ...], Word] = {}
    seen: set[tuple[MatchState, MatchState]] = set()
    start = settled((number, 0) for number in range(len(patterns)))
    queue: deque[tuple[Word, tuple[MatchState, MatchState]]] = deque([((), (start, start))])
    steps = 0
    while queue:
        word, before = queue.popleft()
        for symbol in alphabet if word else filter(may_start, alphabet):
            if (states := after_both(*before, symbol)) not in seen:
                seen.add(states)
                queue.append(((*word, symbol), states))
                found.setdefault(tuple(map(matched, states)), (*word, symbol))
        steps += len(before[0]) * len(alphabet)
        if len(seen) > _MOST_STATES or steps > _MOST_STEPS:
            raise TooIntricate
    return list(found.values())
