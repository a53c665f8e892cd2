"""MCP over Streamable HTTP: what a client's messages ask for, and which entries of a list it may be shown.

The body is what is judged. Headers that repeat a part of it must agree, since a gateway may go by them.
"""

import base64
import json
import re
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import unquote

import msgspec
from msgspec import Struct

from egressgate.proxy.content import strict_json
from egressgate.proxy.content.errors import ContentTooLarge, Unreadable
from egressgate.proxy.content.strict_json import JsonObject, checked_object, checked_text
from egressgate.proxy.policy.operations import Operation, OperationKind

MAX_BATCH = 100
MAX_SHOWN_ARGUMENTS = 2**16
_MAX_URI = 4096
_LISTS = {
    "tools": (OperationKind.TOOL, "name"),
    "prompts": (OperationKind.PROMPT, "name"),
    "resources": (OperationKind.RESOURCE, "uri"),
    "resourceTemplates": (OperationKind.RESOURCE, "uriTemplate"),
}
_NAMES_A_LIST = re.compile(f'"(?:{"|".join(_LISTS)})"'.encode())
_LISTING = frozenset(("tools/list", "prompts/list", "resources/list", "resources/templates/list"))
_HOUSEKEEPING = re.compile(
    r"initialize|ping|server/discover|logging/setLevel|tasks/(get|result|list|cancel|update)|notifications/[\w/]+"
)
_MESSAGE_KEYS = frozenset(("jsonrpc", "id", "method", "params", "result", "error"))
_PARAMETER_KEYS = frozenset(("name", "uri", "arguments", "ref", "notifications", "_meta"))
_CLIMBS = re.compile(r"(?:^|[/:])\s*\.\.\s*(?:[/?#;]|\Z)|\\|%[0-9a-fA-F]{2}|[\x00-\x1f]")
_REFUSED = -31403
"""Outside the codes that JSON-RPC and MCP reserve."""


class McpMessage(Struct, frozen=True):
    id: str | int | None
    method: str | None
    """A client's answer to a server's request has none."""
    operations: list[Operation]


class McpRequest(Struct, frozen=True):
    messages: list[McpMessage]
    is_batch: bool

    @property
    def operations(self) -> list[Operation]:
        return [operation for message in self.messages for operation in message.operations]

    @property
    def asks_for_a_list(self) -> bool:
        return any(message.method in _LISTING for message in self.messages)


def read(body: bytes, method_header: str | None = None, name_header: str | None = None) -> McpRequest:
    value = strict_json.load(body)
    if (is_batch := isinstance(value, list)) and not 0 < len(value) <= MAX_BATCH:
        raise ContentTooLarge(f"a batch holds from 1 to {MAX_BATCH} messages")
    messages = [_read_message(each) for each in (value if is_batch else [value])]
    for message in messages:
        if method_header is not None and method_header != message.method:
            raise Unreadable("its Mcp-Method header is not the method in its body")
        if name_header is not None and any(_unwrapped(name_header) != each.name for each in message.operations):
            raise Unreadable("its Mcp-Name header is not the name in its body")
    return McpRequest(messages, is_batch)


def refusal(request: McpRequest, text: str, data: object) -> Any:
    """Return the answer to every request among the messages, or None if there is none.

    A tool's is a result, since clients show that to the model and may hide an error.
    """
    result = {"content": [{"type": "text", "text": text}], "isError": True, "resultType": "complete"}
    answers = [
        {"jsonrpc": "2.0", "id": each.id} | ({"result": result} if each.method == "tools/call" else error(text, data))
        for each in request.messages
        if each.method and each.id is not None
    ]
    return (answers if request.is_batch else answers[0]) if answers else None


def error(text: str, data: object) -> JsonObject:
    return {"error": {"code": _REFUSED, "message": text, "data": data}}


def may_hold_a_list(data: bytes) -> bool:
    return b"\\u" in data or _NAMES_A_LIST.search(data) is not None


def filter_lists(value: Any, allows: Callable[[Operation], bool]) -> Iterator[None]:
    """Take what may not be used out of the lists in a server's message or batch. Yield before each list and entry."""
    for message in value if isinstance(value, list) else [value]:
        if not (isinstance(message, dict) and isinstance(result := message.get("result"), dict)):
            continue
        for key in result.keys() & _LISTS:
            if isinstance(entries := result[key], list):
                yield
                (kind, name), result[key] = _LISTS[key], []
                for each in entries:
                    yield
                    if (
                        isinstance(each, dict)
                        and isinstance(each.get(name), str)
                        and allows(Operation(kind, each[name]))
                    ):
                        result[key].append(each)
                if "cacheScope" in result:  # The list is now this agent's own.
                    result["cacheScope"] = "private"


def _read_message(value: object) -> McpMessage:
    message = checked_object(value, "a message", _MESSAGE_KEYS)
    id = message.get("id")
    if message.get("jsonrpc") != "2.0" or message.keys() - _MESSAGE_KEYS or type(id) not in (str, int, type(None)):
        raise Unreadable("it is not a JSON-RPC 2.0 message")
    if ("method" in message) == ("result" in message or "error" in message):
        raise Unreadable("a message has either a method, or a result or an error")
    if "method" not in message:
        return McpMessage(id, None, [])
    method, given = checked_text(message["method"], "its method"), message.get("params")
    parameters = checked_object({} if given is None else given, "`params`", _PARAMETER_KEYS)
    return McpMessage(id, method, list(_operations(method, parameters)))


def _operations(method: str, parameters: JsonObject) -> Iterator[Operation]:
    match method:
        case "tools/call":
            name = checked_text(parameters.get("name"), "the tool's name")
            yield Operation(OperationKind.TOOL, name, arguments=_shown_arguments(parameters))
        case "prompts/get":
            yield _prompt(parameters)
        case "resources/read" | "resources/subscribe" | "resources/unsubscribe":
            yield _resource(parameters.get("uri"))
        case "completion/complete":
            about = checked_object(parameters.get("ref"), "`ref`", frozenset(["type", "name", "uri"]))
            if about.get("type") not in ("ref/prompt", "ref/resource"):
                raise Unreadable("a completion is for a prompt or a resource")
            yield _prompt(about) if about["type"] == "ref/prompt" else _resource(about.get("uri"))
        case "subscriptions/listen":
            yield from map(_resource, _subscriptions(parameters))
        case _ if method not in _LISTING and not _HOUSEKEEPING.fullmatch(method):
            yield Operation(OperationKind.METHOD, method)


def _shown_arguments(parameters: JsonObject) -> str | None:
    """Return what an approver must see. A call that answers a server's questions has those answers too."""
    shown = parameters.get("arguments", {})
    if "inputResponses" in parameters:
        shown = {"arguments": shown, "inputResponses": parameters["inputResponses"]}
    if len(msgspec.json.encode(shown)) > MAX_SHOWN_ARGUMENTS:
        return None
    return json.dumps(shown)  # In ASCII, so that no character can hide or pass for another.


def _subscriptions(parameters: JsonObject) -> list[object]:
    wanted = checked_object(
        parameters.get("notifications", {}), "`notifications`", frozenset(["resourceSubscriptions"])
    )
    # Some servers also take a key in their own language's spelling.
    lists = [value or [] for key, value in wanted.items() if key.replace("_", "").lower() == "resourcesubscriptions"]
    if not all(isinstance(each, list) and len(each) <= MAX_BATCH for each in lists):
        raise Unreadable(f"`resourceSubscriptions` is not a list of up to {MAX_BATCH} URIs")
    return [uri for each in lists for uri in each]


def _prompt(holder: JsonObject) -> Operation:
    return Operation(OperationKind.PROMPT, checked_text(holder.get("name"), "the prompt's name"))


def _resource(value: object) -> Operation:
    if _CLIMBS.search(unquote(uri := checked_text(value, "the resource's URI", _MAX_URI))):
        raise Unreadable("the resource's URI has a dot segment or a backslash, or is encoded twice")
    return Operation(OperationKind.RESOURCE, uri)


def _unwrapped(header: str) -> str:
    if not (match := re.fullmatch(r"=\?base64\?(.*)\?=", header)):
        return header
    try:
        return base64.b64decode(match[1], validate=True).decode()
    except ValueError:
        raise Unreadable("its Mcp-Name header is not valid base64") from None
