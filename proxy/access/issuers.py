"""The operator's list of trusted OIDC issuers: which of their tokens count, and as whom."""

import re
from collections.abc import Iterable, Mapping
from decimal import Decimal
from functools import partial
from pathlib import Path
from typing import Any, Literal

from msgspec import Struct

from egressgate.proxy.access.scopes import parse_scope
from egressgate.proxy.common.text import is_like
from egressgate.proxy.common.units import parse_duration
from egressgate.proxy.policy.destination import parse_issuer_url
from egressgate.proxy.policy.load.document import MappingEntry, Node, load_document
from egressgate.proxy.policy.load.files import ON_DISK, Files
from egressgate.proxy.policy.load.problems import ParseError
from egressgate.proxy.policy.load.values import BOOLEANS, read_choice, read_list, read_mapping, read_parsed, read_text

type Claims = Mapping[str, Any]
type _Literal = Literal["true", "false"] | int | Decimal
"""A boolean is a word here, because Python takes True for 1."""

MAX_SIZE = 2**20
_LONGEST_TTL = 86400
_ALGORITHMS = ("RS256", "RS384", "RS512", "PS256", "PS384", "PS512", "ES256", "ES384", "ES512", "EdDSA")
_SAY_NOTHING = ("iss", "aud", "exp", "iat", "nbf", "jti")
_KEYS = (
    *("issuer", "audience", "claims", "algorithms", "keys_url", "keys_file", "ca", "token_file"),
    *("agent", "principal", "ttl", "name", "groups_claim", "scopes", "sign_in"),
)
_FIELD = re.compile(r"\{([^{}]+)\}")
_BOOLEANS = BOOLEANS | {"y": True, "n": False}
_INTEGER = re.compile(r"[-+]?(?:0|[1-9][0-9]{0,99}|0x[0-9a-f]{1,100}|0o[0-7]{1,100}|0b[01]{1,100})")
_DECIMAL = re.compile(r"[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:e[-+]?[0-9]{1,3})?")


class KeySource(Struct, frozen=True):
    """Where an issuer's public keys are. With neither a URL nor a file, its discovery document says."""

    issuer: str
    url: str | None = None
    file: Path | None = None
    ca: Path | None = None
    token_file: Path | None = None


class SignIn(Struct, frozen=True):
    client_secret_file: Path | None = None
    scope: str = "openid email profile"


class Pin(Struct, frozen=True):
    """The values that an entry accepts for one claim."""

    name: str
    patterns: tuple[str, ...]
    literals: frozenset[_Literal]
    """The booleans and numbers among them. These match only a claim that is a boolean or a number in the token."""

    def is_met(self, claims: Claims) -> bool:
        if any(is_like(value, pattern) for value in values_of(claims, self.name) for pattern in self.patterns):
            return True
        typed = (item for item in _items(claims, self.name) if isinstance(item, int | float))
        return any(_literal(str(item)) in self.literals for item in typed)


class Issuer(Struct, frozen=True, kw_only=True):
    """One entry. It gives either an `agent`, for a workload, or `scopes`, for people."""

    keys: KeySource
    audience: str
    algorithms: tuple[str, ...]
    claims: tuple[Pin, ...]
    agent: str | None
    principal: str
    ttl: float
    name: str
    groups_claim: str
    scopes: tuple[tuple[str, tuple[str, ...]], ...]
    sign_in: SignIn | None

    def unmet_claim(self, claims: Claims) -> str | None:
        """Return the first pinned claim that the token does not have."""
        return next((pin.name for pin in self.claims if not pin.is_met(claims)), None)

    def scopes_for(self, claims: Claims) -> tuple[str, ...]:
        groups = values_of(claims, self.groups_claim)
        return tuple(dict.fromkeys(scope for group, scopes in self.scopes if group in groups for scope in scopes))


def values_of(claims: Claims, name: str) -> list[str]:
    """Return a claim, or each item of one that is a list, as text."""
    items = _items(claims, name)
    return [str(item).lower() if isinstance(item, bool) else str(item) for item in items if isinstance(item, str | int)]


def _items(claims: Claims, name: str) -> list[object]:
    """Return a claim's items, or else the claim alone. A slash in its name leads into an object."""
    value: Any = claims
    for step in [name] if name in claims else name.split("/"):
        value = value.get(step) if isinstance(value, Mapping) else None
    return value if isinstance(value, list) else [value]


def fill(template: str, claims: Claims) -> str:
    """Put claims in place of the {names} in a template. Raise `ValueError` if one is missing."""

    def claim(match: re.Match[str]) -> str:
        if len(values := values_of(claims, match[1])) != 1 or not values[0]:
            raise ValueError(f"it has no claim {match[1]}")
        if match[1] == "email" and "false" in map(str.lower, values_of(claims, "email_verified")):
            raise ValueError("its email address is not verified")
        return values[0]

    return _FIELD.sub(claim, template)


def agents_by_issuer(entries: Iterable[Issuer]) -> dict[str, list[str]]:
    """Map each issuer to the patterns of the agents that its entries can name."""
    found: dict[str, list[str]] = {}
    for entry in entries:
        if entry.agent:
            found.setdefault(entry.keys.issuer, []).append(_FIELD.sub("*", entry.agent))
    return found


def load_issuers(path: Path | None, files: Files = ON_DISK) -> tuple[Issuer, ...]:
    if path is None:
        return ()
    return load_document(path, "the list of issuers", partial(_read_issuers, path.absolute().parent), MAX_SIZE, files)


def _read_issuers(folder: Path, document: Node) -> tuple[Issuer, ...]:
    entries = read_list(read_mapping(document, "the issuers file", ["issuers"]).get("issuers"))
    return tuple(_read_issuer(node, folder) for node in entries)


def _read_issuer(node: Node, folder: Path) -> Issuer:
    fields = read_mapping(node, "an issuer", _KEYS)
    if missing := [key for key in ("issuer", "audience") if key not in fields]:
        raise ParseError(node.line, f"this entry needs `{missing[0]}`, as its tokens have it.")
    if ("agent" in fields) == ("scopes" in fields) or ("sign_in" in fields and "agent" in fields):
        raise ParseError(
            node.line, "an entry has either `agent`, for workloads, or `scopes` and `sign_in`, for people."
        )

    def text(key: str, default: str) -> str:
        return read_text(fields[key], key) if key in fields else default

    def path(key: str, among: Mapping[str, Node] = fields) -> Path | None:
        return folder / read_text(among[key], key) if key in among else None

    claims = tuple(map(_read_pin, _entries(fields, "claims")))
    scopes = tuple(
        (entry.key, tuple(read_parsed(each, "scopes", parse_scope) for each in read_list(entry.node)))
        for entry in _entries(fields, "scopes")
    )
    if not (scopes or text("agent", "")):
        raise ParseError(node.line, "this entry gives nothing. Name an `agent`, or list a group under `scopes`.")
    pins = [pin for pin in claims if pin.name not in _SAY_NOTHING and all(each.strip("*") for each in pin.patterns)]
    if not (pins or scopes):
        fix = (
            "Anyone with an account there could choose that audience. Add `claims`, such as your own organisation's id"
        )
        raise ParseError(node.line, f"this entry pins no claim beyond the audience. {fix}.")
    ttl = read_parsed(fields["ttl"], "ttl", parse_duration) if "ttl" in fields else 900
    if ttl > _LONGEST_TTL:
        raise ParseError(fields["ttl"].line, "`ttl` is at most 24h. A workload that runs longer renews its token.")
    keys_url = read_parsed(fields["keys_url"], "keys_url", parse_issuer_url) if "keys_url" in fields else None
    issuer = read_parsed(fields["issuer"], "issuer", str if keys_url or "keys_file" in fields else parse_issuer_url)
    by_lower_case = {each.lower(): each for each in _ALGORITHMS}
    algorithms = [read_choice(each, "algorithms", by_lower_case) for each in read_list(fields.get("algorithms"))]
    sign_in = None
    if "sign_in" in fields:
        own = read_mapping(fields["sign_in"], "`sign_in`", SignIn.__struct_fields__)
        sign_in = SignIn(
            path("client_secret_file", own), *([read_text(own["scope"], "scope")] if "scope" in own else [])
        )
    return Issuer(
        keys=KeySource(issuer, keys_url, path("keys_file"), path("ca"), path("token_file")),
        audience=text("audience", ""),
        algorithms=tuple(by_lower_case[each] for each in algorithms) or ("RS256", "ES256"),
        claims=claims,
        agent=text("agent", "") or None,
        principal=text("principal", "{sub}"),
        ttl=ttl,
        name=text("name", "{email}"),
        groups_claim=text("groups_claim", "groups"),
        scopes=scopes,
        sign_in=sign_in,
    )


def _read_pin(entry: MappingEntry) -> Pin:
    """Read a claim's values. Some issuers send booleans and integers as text, so an unquoted one matches that too."""
    patterns, literals = [], set()
    for node in read_list(entry.node):
        patterns.append(text := read_text(node, entry.key))
        if (literal := _literal(text)) is not None:
            literals.add(literal)
            if node.is_typed and not isinstance(literal, Decimal):  # As text, 1.10 is not 1.1, and 065 is not 65.
                patterns.append(str(literal))
    if not patterns:
        raise ParseError(entry.line, f"the claim `{entry.key}` has no value, so no token could match. Give it one.")
    return Pin(entry.key, tuple(patterns), frozenset(literals))


def _literal(text: str) -> _Literal | None:
    """Return the boolean or the number that this spells in YAML, if any."""
    if (text := text.lower()) in _BOOLEANS:
        return "true" if _BOOLEANS[text] else "false"
    digits = text[:1] + text[1:].replace("_", "")
    if _INTEGER.fullmatch(digits):
        return int(digits, 0)
    return Decimal(digits) if _DECIMAL.fullmatch(digits) else None


def _entries(fields: Mapping[str, Node], key: str) -> list[MappingEntry]:
    if key not in fields:
        return []
    if not isinstance(entries := fields[key].value, dict):
        raise ParseError(fields[key].line, f"under `{key}` go `name: value` lines.")
    return list(entries.values())
