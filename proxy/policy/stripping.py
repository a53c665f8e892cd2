"""Which of the sandbox's own credentials are removed from a request whose rule adds one.

An origin that gets two credentials may use either, so an agent could upload to a stranger's account on an allowed
host. Names are compared in every spelling that an origin may accept. Whatever is not removed stays as it was sent.

A query parameter with a credential's name may be an ordinary argument, without which the origin would get another
request. So it is removed only if it stands in for the rule's secret, and otherwise the request is refused.

A placeholder is removed under every rule. An origin would answer it with 401, even where it serves anonymous clients.
"""

import base64
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import lru_cache
from urllib.parse import unquote

from egressgate.proxy.policy.terms import PLACEHOLDER, Credential

type HeaderValues = list[tuple[str, str]]
type FieldPairs = Sequence[tuple[str, str]]

NAMES = (
    *("auth", "bearer", "cookie", "cookie2", "jwt", "key", "passwd", "password", "secret", "token"),
    *("client_assertion", "id_token", "oauth_consumer_key", "oauth_signature", "refresh_token"),
    *("bearer_token", "deploy_token", "job_token", "private_token", "circle-token", "session_token"),
    *("sig", "signature", "AWSAccessKeyId", "X-Amz-Credential", "X-Amz-Signature"),
    *("GoogleAccessId", "X-Goog-Credential", "X-Goog-Signature", "$httpHeaders"),
    *("X-Auth-Email", "X-Hny-Team", "X-Honeycomb-Team", "X-JFrog-Art-Api", "sentry_key"),
)
"""The names of headers and query parameters that carry a credential. `$httpHeaders` puts any header in a query."""
ENDINGS = (
    *("authorization", "authentication", "access-token", "api-token", "auth-token", "security-token"),
    *("api-key", "access-key", "app-key", "application-key", "auth-key", "functions-key", "license-key"),
    *("master-key", "secret-key", "subscription-key", "api-secret", "client-secret"),
)
"""A name with one of these endings carries a credential too, as X-Goog-Api-Key does."""
HEADER_ENDINGS = ("auth", "jwt", "jwt-assertion", "password", "secret", "token")
"""These endings count only in headers. In a query they are more often page markers and ordinary arguments."""
HARMLESS_ENDINGS = (
    *("client-token", "continuation-token", "csrf-token", "idempotency-token", "lock-token", "next-token"),
    *("page-token", "sync-token", "x-ms-session-token", "xsrf-token"),
)
"""These tokens identify no account, so they are not removed."""

_MAX_DECODINGS = 3
_MOST_REMEMBERED = 256
_PLAIN_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")
_PLACEHOLDER_WORD = PLACEHOLDER.rpartition("-")[2]
"""No URL encoder changes this part of the placeholder."""
_SEPARATOR = re.compile(r"[&;]")
_NAME_OF_A_PARAMETER = re.compile(r"[&;]([^&;=]*+)=")
_PUNCTUATION = re.compile(r"[\W_]+")
_IIS_ESCAPE = re.compile(r"%[uU]([0-9A-Fa-f]{4})")
_BEFORE_SUBSCRIPT = re.compile(r"[\[\]]*([^\[\]\0]*)")


def fold_name(name: str) -> str:
    """Return a name without its case and punctuation, so that api_key, API-Key and apiKey are one."""
    return _PUNCTUATION.sub("", unicodedata.normalize("NFKC", name).upper().casefold())


_NAMES = frozenset(map(fold_name, NAMES))
_ENDINGS = tuple(map(fold_name, ENDINGS))
_HEADER_ENDINGS = tuple(map(fold_name, HEADER_ENDINGS))
_HARMLESS_ENDINGS = tuple(map(fold_name, HARMLESS_ENDINGS))
_SUBPROTOCOLS = fold_name("Sec-WebSocket-Protocol")


class Stripper:
    """Removes the sandbox's credentials under one rule's `credential`."""

    def __init__(self, *credentials: Credential) -> None:
        self._added = frozenset(fold_name(each.place) for each in credentials)
        self._own_queries = frozenset(fold_name(each.query) for each in credentials if each.query)
        self._kept = frozenset(fold_name(name) for each in credentials for name in each.keep)
        self._signs = any(each.sigv4 for each in credentials)
        self._harmless: set[str] = set()
        """Names that have been found to be neither a credential's header nor its parameter. Clients repeat a few."""
        places = {spelling(each.place) for each in credentials for spelling in (str, str.lower)}
        self._never_sent = {name for name in places if fold_name(name) not in self._kept}
        """The usual spellings of the headers that the secrets replace."""

    def headers(self, headers: Iterable[tuple[str, str]]) -> HeaderValues:
        """Return the headers, or trailers, that may be sent on."""
        rest: HeaderValues = []
        offered: list[str] = []
        harmless = self._harmless
        for field in headers:
            if field[0] in harmless:
                rest.append(field)
            elif field[0] not in self._never_sent and not self._removes_header(*field):
                name, value = field
                rest.append(field)
                if fold_name(name) == _SUBPROTOCOLS:
                    offered += map(str.strip, value.split(","))
                elif not self.would_remove(name):
                    self._remember(name)
        if not offered or (protocols := self._subprotocols(offered)) == offered:
            return rest
        rest = [(name, value) for name, value in rest if fold_name(name) != _SUBPROTOCOLS]
        return [*rest, ("sec-websocket-protocol", ", ".join(protocols))] if protocols else rest

    def target(self, target: str) -> str:
        """Return the path and query without credentials."""
        return target if self._is_harmless(target) else _without_parameters(target, self._credential_names)

    def foreign_parameter(self, target: str) -> str | None:
        """Return the name of a parameter that may be a credential, and is neither the rule's own nor a placeholder."""
        for parameter in () if self._is_harmless(target) else dict.fromkeys(_SEPARATOR.split(target.partition("?")[2])):
            for name in self._credential_names(parameter):
                if fold_name(name) not in self._own_queries and not _is_placeholder(parameter.partition("=")[2]):
                    return name
        return None

    def adds_secret(self, credential: Credential, headers: Iterable[tuple[str, str]], target: str) -> bool:
        """Return False if the sandbox's own value stays in the very place that the secret would go in."""
        if not self._kept or (place := fold_name(credential.place)) not in self._kept:
            return True
        if credential.query:
            staying = _SEPARATOR.split(self.target(target).partition("?")[2])
            return not any(fold_name(_decode(each.partition("=")[0])) == place for each in staying if "=" in each)
        return not any(fold_name(name) == place and not self._removes_header(name, value) for name, value in headers)

    def would_remove(self, name: str) -> bool:
        """Return whether anything of this name is removed without `keep`."""
        return self._names_header(folded := fold_name(name)) or folded == _SUBPROTOCOLS

    def _is_harmless(self, target: str) -> bool:
        return self._harmless.issuperset(_NAME_OF_A_PARAMETER.findall("&" + target.partition("?")[2]))

    def _remember(self, name: str) -> None:
        if len(self._harmless) < _MOST_REMEMBERED and _PLAIN_NAME.fullmatch(name):
            self._harmless.add(name)

    def _names_credential(self, folded: str) -> bool:
        return folded in self._added or folded in _NAMES or folded.endswith(_ENDINGS)

    def _names_header(self, folded: str) -> bool:
        if self._signs and folded.startswith("xamzmeta"):  # An object's own metadata may have any name.
            return False
        likely = folded.endswith(_HEADER_ENDINGS) and not folded.endswith(_HARMLESS_ENDINGS)
        return likely or self._names_credential(folded)

    def _keeps(self, folded: str, value: str) -> bool:
        return folded in self._kept and not _is_placeholder(value)

    def _removes_header(self, name: str, value: str) -> bool:
        return self._names_header(folded := fold_name(name)) and not (value and self._keeps(folded, value))

    def _credential_names(self, parameter: str) -> list[str]:
        """Return the readings of a parameter's name under which it carries a credential that is not kept."""
        name, equals, value = parameter.partition("=")
        if not equals or name in self._harmless:
            return []
        if not self.would_remove(name):
            self._remember(name)
        name = _decode(name)
        # PHP and Rails read key[] and [key] as key. PHP also ends a name at NUL, and reads api[key as api_key.
        readings = {
            fold_name(each): each for each in (name, name.partition("\0")[0], _BEFORE_SUBSCRIPT.findall(name)[0])
        }
        return [
            reading
            for folded, reading in readings.items()
            if self._names_credential(folded) and not self._keeps(folded, value)
        ]

    def _subprotocols(self, offered: Sequence[str]) -> list[str]:
        """Return the subprotocols that hold no key. Browser APIs take one as "api-key.KEY" or as "token, KEY"."""
        allowed, follows_name = [], False
        for protocol in offered:
            labels = [self._names_header(fold_name(label)) for label in re.split("[. ]", protocol)]
            if not (follows_name or any(labels)) or self._keeps(_SUBPROTOCOLS, protocol):
                allowed.append(protocol)
            follows_name = labels == [True]
        return allowed


stripper_for = lru_cache(maxsize=256)(Stripper)


def may_hold_a_placeholder(head: str) -> bool:
    return _PLACEHOLDER_WORD in head or "basic " in head.lower()


def target_without_placeholders(target: str) -> str:
    return _without_parameters(target, _is_placeholder) if _PLACEHOLDER_WORD in target else target


def headers_without_placeholders(headers: FieldPairs, spared: Sequence[str]) -> FieldPairs:
    """Those that `spared` names in lower case are left as they are."""
    rest = []
    for name, value in headers:
        if not may_hold_a_placeholder(value) or name.lower() in spared or not _is_placeholder(value):
            rest.append((name, value))
        elif fold_name(name) == _SUBPROTOCOLS:
            others = [each.strip() for each in value.split(",") if not _is_placeholder(each)]
            rest += [(name, ", ".join(others))] if others else []
    return rest


def _without_parameters(target: str, is_removed: Callable[[str], object]) -> str:
    """Some origins split a query at `;` as well as at `&`."""
    path, _, query = target.partition("?")
    removed = query and set(filter(is_removed, set(_SEPARATOR.split(query))))
    if not removed:
        return target
    groups = ([each for each in group.split(";") if each not in removed] for group in query.split("&"))
    query = "&".join(";".join(group) for group in groups if group)
    return f"{path}?{query}" if query else path


def _decode(text: str) -> str:
    """Undo percent-encoding several times, since a gateway and the server behind it may each decode."""
    for _ in range(_MAX_DECODINGS):
        if "%" in text:
            text = unquote(_IIS_ESCAPE.sub(lambda escape: chr(int(escape[1], 16)), text))
    return text


def _is_placeholder(value: str) -> bool:
    scheme, _, encoded = value.partition(" ")
    with suppress(ValueError):
        if scheme.lower() == "basic":
            value = base64.b64decode(encoded).decode("latin-1")
    return PLACEHOLDER in _decode(value)
