"""Readers for the keys that govern an allow: `agents`, `requests`, `credential`, `limits` and `tolerates`."""

import re
from collections.abc import Callable
from functools import partial

from egressgate.proxy.policy import keys
from egressgate.proxy.policy.agents import Audience, parse_agent_pattern
from egressgate.proxy.policy.aws_requests import NEVER_SIGNED
from egressgate.proxy.policy.credentials import Credential
from egressgate.proxy.policy.limits import Limits, parse_rate
from egressgate.proxy.policy.load.document import Node
from egressgate.proxy.policy.load.problems import ParseError, quoted
from egressgate.proxy.policy.load.values import read_list, read_mapping, read_text
from egressgate.proxy.policy.request_rules import RequestPattern, parse_request_pattern
from egressgate.proxy.policy.stripping import fold_name
from egressgate.proxy.policy.taints import parse_taint_name

SECRET_NAME = re.compile(r"[a-z0-9][a-z0-9_.-]{0,63}")
_HEADER = re.compile(r"[A-Za-z0-9_-]{1,64}")
_FRAMING = ("host", "content-length", "transfer-encoding", "connection", "upgrade", "expect", "te", "trailer")
_KEPT_NAME = re.compile(r"(?=.*[A-Za-z0-9])[A-Za-z0-9$_.-]{1,64}")
_VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_]{0,127}")


def read_parsed[T](node: Node, key: str, parse: Callable[[str], T]) -> T:
    text = read_text(node, key)
    try:
        return parse(text)
    except ValueError as error:
        raise ParseError(node.line, f"`{key}` cannot be {quoted(text)}: {error}.") from None


def read_audience(node: Node | None) -> Audience:
    return () if node is None else (tuple(sorted(set(_read_non_empty(node, "agents", parse_agent_pattern)))),)


def read_requests(node: Node | None) -> tuple[RequestPattern, ...]:
    return () if node is None else tuple(_read_non_empty(node, "requests", parse_request_pattern))


def read_taints(node: Node | None, key: str) -> tuple[str, ...]:
    return tuple(sorted({read_parsed(item, key, parse_taint_name) for item in read_list(node)}))


def read_limits(node: Node | None) -> Limits | None:
    if node is None:
        return None
    fields = read_mapping(node, "`limits`", keys.LIMITS)
    if not fields:
        raise ParseError(node.line, "`limits` is empty. Give `requests`, `upload` or `tokens`, or remove it.")
    return Limits(
        **{key: read_parsed(rate, key, partial(parse_rate, as_size=key == "upload")) for key, rate in fields.items()}
    )


def read_credentials(node: Node | None) -> tuple[Credential, ...]:
    """Read a rule's `credential`, which is one or a list."""
    if node is None:
        return ()
    credentials = tuple(map(_read_credential, read_list(node) or [node]))
    if len({(bool(each.query), fold_name(each.place)) for each in credentials}) < len(credentials):
        raise ParseError(
            node.line, "two of these credentials go in the same place. Give each its own `header` or `query`."
        )
    if any(each.sigv4 for each in credentials) and any(each.keep for each in credentials):
        raise ParseError(node.line, "a rule that signs keeps none of the sandbox's own credentials. Remove `keep`.")
    return credentials


def _read_credential(node: Node) -> Credential:
    """No error quotes a value, since the author may have pasted the secret itself."""
    fields = read_mapping(node, "`credential`", keys.CREDENTIAL)
    keep = tuple(read_text(item, "keep") for item in read_list(fields.get("keep")))
    texts = {key: read_text(value, key) for key, value in fields.items() if key not in ("keep", "sigv4")}
    services = _read_services(fields["sigv4"]) if "sigv4" in fields else ()
    texts["secret"] = texts.get("secret", "").lower()
    header, value, user = texts.get("header", "x"), texts.get("value", "{secret}"), texts.get("basic", "x")
    problems = {
        "secret": not SECRET_NAME.fullmatch(texts["secret"])
        and "needs `secret`, the name of an entry in the --secrets file",
        "header": (not _HEADER.fullmatch(header) or header.lower() in _FRAMING or header.lower().startswith("proxy-"))
        and "needs a `header` that is a plain name, such as Authorization or X-Api-Key",
        "value": not ("{secret}" in value and value.isascii() and value.isprintable())
        and 'needs a `value` of one ASCII line with {secret} in it, such as "Bearer {secret}"',
        "basic": "basic" in texts
        and (":" in user or bool(texts.keys() & {"header", "value"}))
        and "takes in `basic` a user name with no colon, and then no `header` or `value`",
        "query": "query" in texts
        and (not _KEPT_NAME.fullmatch(texts["query"]) or bool(texts.keys() & {"header", "basic"}))
        and "takes in `query` a parameter's name, such as key, and then no `header` or `basic`",
        "sigv4": bool(services and texts.keys() & {"header", "value", "basic", "query"})
        and "signs with `sigv4`, and so takes no `header`, `value`, `basic` or `query`",
        "placeholder": not _VARIABLE.fullmatch(texts.get("placeholder", "x"))
        and "needs a `placeholder` that is a variable's name, such as GH_TOKEN",
        "keep": not all(map(_KEPT_NAME.fullmatch, keep))
        and "takes in `keep` a list of whole names of headers or query parameters, such as [Authorization, key]",
    }
    for key, problem in problems.items():
        if problem:
            raise ParseError(fields.get(key, node).line, f"this credential {problem}.")
    if "query" in texts or (header.lower() != "authorization" and "header" in texts):
        texts.setdefault("value", "{secret}")
    return Credential(**texts, keep=keep, sigv4=services)


def _read_services(node: Node) -> tuple[str, ...]:
    services = read_list(read_mapping(node, "`sigv4`", keys.SIGV4).get("services"))
    if not services:
        raise ParseError(node.line, "`sigv4` needs `services`, such as services: [s3].")
    return tuple(sorted({read_parsed(item, "services", _parse_service) for item in services}))


def _parse_service(text: str) -> str:
    if text.lower() in NEVER_SIGNED:
        raise ValueError("its answers hold real keys, so it is never signed for")
    if not re.fullmatch(r"[a-z0-9.-]{1,64}", text.lower()):
        raise ValueError("write one service's signing name, such as s3")
    return text.lower()


def _read_non_empty[T](node: Node, key: str, parse: Callable[[str], T]) -> list[T]:
    """Read a list with at least one item. An empty list could mean all or none, so it is an error."""
    if not (items := read_list(node)):
        raise ParseError(node.line, f"`{key}` is empty. List at least one, or remove the key to mean all.")
    return [read_parsed(item, key, parse) for item in items]
