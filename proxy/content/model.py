"""Requests to a model's API: the models, the hosted tools and the URLs that a provider would act on.

Providers keep adding places for these, so the whole request is walked, and a key means the same at any depth. Only what
is known to be data for the model, such as a tool's schema, is passed over.
"""

import math
import re
from collections.abc import Iterator
from enum import Enum, auto
from typing import Any

import msgspec

from egressgate.proxy.content import strict_json
from egressgate.proxy.content.errors import TooLarge, Unreadable
from egressgate.proxy.content.routes import loose_paths
from egressgate.proxy.content.strict_json import JsonObject, checked_object, checked_text, fold
from egressgate.proxy.content.usage import MAX_TOKENS
from egressgate.proxy.policy.content_rules import OPEN_WEB, ModelApi, undated
from egressgate.proxy.policy.destination import Malformed, parse_host
from egressgate.proxy.policy.operations import Operation, OperationKind, fetch_of
from egressgate.proxy.policy.request_rules import HttpRequest

MAX_OPERATIONS = 2000
_BYTES_IN_A_TOKEN = 4
_USUAL_OUTPUT = 4096
_TOKENS_IN_AN_IMAGE = 5000
"""Providers scale an image down, so a larger file costs no more than about this."""


class Route(Enum):
    CHAT = auto()
    """OpenAI's chat and completions, whose streams give their usage only if asked to."""
    INFERENCE = auto()
    COUNTING = auto()
    """It is judged as inference is, and uses no tokens."""
    BATCH = auto()


# A rule's `requests` may put these below any prefix, as servers that copy an API do.
_ENDINGS = {
    "/completions": Route.CHAT,
    "/messages": Route.INFERENCE,
    "/responses": Route.INFERENCE,
    "/responses/compact": Route.INFERENCE,
    "/embeddings": Route.INFERENCE,
    "/messages/count_tokens": Route.COUNTING,
    "/responses/input_tokens": Route.COUNTING,
    "/batches": Route.BATCH,
}
_CLIENT_TOOLS = {
    ModelApi.ANTHROPIC: {
        *("custom", "bash", "text_editor", "computer", "memory", "wait", "browser_toolset", "computer_toolset"),
    },
    ModelApi.OPENAI: {
        *("function", "custom", "namespace", "computer", "computer_use_preview", "local_shell", "apply_patch"),
    },
}
_SWITCHES = {
    "mcp_servers": "mcp",
    "container": "code_execution",
    "web_search_options": OPEN_WEB,
    **{key: key for key in ("prompt", "plugins", "search_parameters", "data_sources")},
}
"""Keys of a request that turn on a hosted tool or stored settings, with the name that `hosted_tools` knows each by."""
_DATA = frozenset(
    (
        *("input_schema", "output_schema", "parameters", "schema", "json_schema", "input_examples", "metadata"),
        *("arguments", "citations", "annotations", "action", "actions", "results", "outputs", "tabs", "state_changes"),
        *("tool_choice", "logit_bias", "headers", "current_url"),
    )
)
"""What is below these keys is for the model to read, or is a record of what was done."""
_CALLS = ("tool_use", "server_tool_use", "mcp_tool_use")
_RESULTS = ("web_search_result", "web_fetch_result")
_MAY_BE_URLS = ("file_data", "file_id", "api_base")
_OUTPUT_LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
_CHOICES = ("n", "best_of")
_JUDGED = frozenset(
    (
        *("type", "model", "models", "tools", "definition", "allowed_domains", "filters", "external_web_access"),
        *("environment", "execution", "network_policy", "stream", "stream_options", "include_usage", "background"),
        *("requests", "params", *_SWITCHES, *_MAY_BE_URLS, *_OUTPUT_LIMITS, *_CHOICES),
    )
)
_MODEL = re.compile(r"(?!.*\.\.)[\w.:/@+\[\]-]+", re.ASCII)
_SCHEME = re.compile(r"\s*[A-Za-z][A-Za-z0-9+.-]{0,30}:")


def route_of(request: HttpRequest) -> Route | None:
    """Return None for a request that is not for a model, such as one for files."""
    paths = loose_paths(request)
    # Some routers take what follows a dot for a format.
    paths |= {re.sub(r"\.\w+\Z", "", path) for path in paths if "." in path}
    found = (route for ending, route in _ENDINGS.items() if any(path.endswith(ending) for path in paths))
    return next(found, None) if request.method.upper() not in ("GET", "HEAD", "DELETE") or request.has_body else None


class ModelRequest:
    def __init__(self, api: ModelApi, route: Route, body: bytes) -> None:
        self.value = checked_object(strict_json.load(body), "the request", _JUDGED)
        self.body = body
        """The bytes to send."""
        self._api = api
        self._found: dict[Operation, None] = {}
        if route is not Route.BATCH:
            self._read_request(self.value)
        elif api is ModelApi.ANTHROPIC:
            for entry in _list(self.value.get("requests")):
                parameters = checked_object(entry, "a batch's entry", _JUDGED).get("params")
                self._read_request(checked_object(parameters, "`params`", _JUDGED))

    @property
    def operations(self) -> list[Operation]:
        return list(self._found)

    @property
    def most_tokens(self) -> int:
        """Estimate its input from the bytes to send, and add all the output that it allows."""
        images = _inline_images(self._api, self.value.get("messages") or self.value.get("input"))
        excess = sum(max(len(image) // _BYTES_IN_A_TOKEN - _TOKENS_IN_AN_IMAGE, 0) for image in images)
        # The older completions API answers each prompt of a list. A list of numbers is one prompt's tokens.
        prompts = sum(isinstance(each, str | list) for each in _list(self.value.get("prompt"))) or 1
        output = (self._largest(_OUTPUT_LIMITS) or _USUAL_OUTPUT) * (self._largest(_CHOICES) or 1) * prompts
        return min(len(self.body) // _BYTES_IN_A_TOKEN - excess + output, MAX_TOKENS)

    def ask_for_usage(self) -> bool:
        """Make a streamed chat report its usage. Return whether that changed `body`."""
        options = checked_object(self.value.get("stream_options") or {}, "`stream_options`", _JUDGED)
        if not self.value.get("stream") or options.get("include_usage") is True:
            return False
        self.value["stream_options"] = options | {"include_usage": True}
        self.body = msgspec.json.encode(self.value)
        return True

    def _largest(self, keys: tuple[str, ...]) -> int:
        """Return the largest count under these keys, or 0 if none is above zero."""
        counts = [0]
        for key in keys:
            if (count := self.value.get(key)) is not None:
                if type(count) not in (int, float):  # Some servers would read "9000" as a number.
                    raise Unreadable(f"its `{key}` is not a number")
                counts.append(math.ceil(min(max(count, 0), MAX_TOKENS)))
        return max(counts)

    def _read_request(self, request: JsonObject) -> None:
        self._add_model(request.get("model"))
        for key, name in _SWITCHES.items():
            # In the older completions API, `prompt` is only text.
            if request.get(key) not in (None, []) and (key != "prompt" or isinstance(request[key], dict)):
                self._add(Operation(OperationKind.HOSTED_TOOL, name))
        self._walk(request, None)

    def _walk(self, value: Any, parent: str | None) -> None:
        if isinstance(value, list):
            for item in value:
                if isinstance(item, dict | list):
                    self._walk(item, parent)
            return
        is_block = self._api is ModelApi.ANTHROPIC and parent == "content"
        kind = value.get("type") if is_block else None
        for key, item in value.items():
            if not (key in _DATA or (key == "input" and kind in _CALLS) or (key == "url" and kind in _RESULTS)):
                self._read_key(key, item)
                if isinstance(item, dict | list):
                    self._walk(item, key)

    def _read_key(self, key: str, value: object) -> None:
        if _names_a_url(key):
            for url in _list(value):
                if url and isinstance(url, str):
                    self._add_url(url)
        elif value is None or key not in _JUDGED:
            return
        elif key in _MAY_BE_URLS and isinstance(value, str) and _SCHEME.match(value):
            self._add_url(value)
        elif key in ("model", "models"):
            for model in _list(value):
                self._add_model(model)
        elif key in ("tools", "definition"):
            for tool in _list(value):
                self._read_tool(checked_object(tool, "a tool", _JUDGED))
        elif key == "network_policy":
            policy = checked_object(value, "`network_policy`", _JUDGED)
            if policy.get("type") != "disabled":
                self._add_domains(policy)

    def _read_tool(self, tool: JsonObject) -> None:
        kind = "custom" if tool.get("type") is None else checked_text(tool["type"], "a tool's type")
        if undated(kind) in _CLIENT_TOOLS[self._api] or _is_set_to_run_on_the_client(kind, tool):
            return
        self._add(Operation(OperationKind.HOSTED_TOOL, "mcp" if kind == "mcp_toolset" else kind))
        if kind.startswith("web_fetch"):
            self._add_domains(tool)
        elif kind.startswith("web_search") and self._api is ModelApi.OPENAI:  # This one opens pages too.
            if kind.startswith("web_search_preview"):  # It ignores every restriction.
                self._add_domains({})
            elif tool.get("external_web_access") is not False:
                self._add_domains(checked_object(tool.get("filters") or {}, "`filters`", _JUDGED))
        elif tool.get("connector_id") or tool.get("tunnel_id"):  # These reach a server that no URL names.
            self._add(Operation(OperationKind.HOSTED_TOOL, "mcp_connector"))

    def _add_domains(self, holder: JsonObject) -> None:
        if not (domains := _list(holder.get("allowed_domains") or [])):
            self._add(Operation(OperationKind.HOSTED_TOOL, OPEN_WEB))
        for domain in domains:
            try:
                host = parse_host(checked_text(domain, "a domain").partition("/")[0])
            except Malformed:
                raise Unreadable("one of its `allowed_domains` is not a host's name") from None
            self._add(Operation(OperationKind.DOMAIN, str(host)))

    def _add_model(self, value: object) -> None:
        if not _MODEL.fullmatch(name := checked_text(value, "a model's name")):  # Some gateways take a list in one.
            raise Unreadable("a model's name has a character that no model's has")
        self._add(Operation(OperationKind.MODEL, name))

    def _add_url(self, url: str) -> None:
        if url.startswith("data:"):
            return
        try:
            self._add(fetch_of(url))
        except Malformed as error:
            raise Unreadable(str(error)) from None

    def _add(self, operation: Operation) -> None:
        self._found[operation] = None
        if len(self._found) > MAX_OPERATIONS:
            raise TooLarge(f"it names over {MAX_OPERATIONS:,} different URLs, tools and models")


def _names_a_url(key: str) -> bool:
    """Raise `Unreadable` for a key that a lenient parser would take for one that is judged."""
    if (folded := fold(key)) != key and folded in _JUDGED:
        raise Unreadable("a key is spelled in a way that only some parsers accept")
    return folded.endswith(("url", "urls", "uri"))


def _inline_images(api: ModelApi, items: object) -> Iterator[str]:
    """Yield the images in a conversation. Anywhere else, a provider may read the same bytes as text."""
    for item in _list(items):
        match api, item:
            case ModelApi.ANTHROPIC, {"type": "image", "source": {"type": "base64", "data": str(data)}}:
                yield data
            case ModelApi.OPENAI, (
                {"type": "image_url", "image_url": {"url": str(url)}}
                | {"type": "input_image" | "computer_screenshot", "image_url": str(url)}
            ) if url.startswith("data:image/"):
                yield url
            case _, {"content": inner} | {"output": inner}:
                yield from _inline_images(api, inner)


def _is_set_to_run_on_the_client(kind: str, tool: JsonObject) -> bool:
    if kind == "shell":
        return checked_object(tool.get("environment") or {}, "`environment`", _JUDGED).get("type") == "local"
    return kind in ("tool_search", "video_read") and tool.get("execution") == "client"


def _list(value: object) -> list[Any]:
    return value if isinstance(value, list) else [value]
