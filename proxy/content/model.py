"""Requests to a model's API: the models, hosted tools, URLs and stored ids that a provider would act on.

Providers keep adding places for these, so the whole request is walked, and a key means the same at any depth. Only what
is known to be data for the model, such as a tool's schema, is passed over.
"""

import base64
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import msgspec

from egressgate.proxy.content import strict_json
from egressgate.proxy.content.errors import ContentTooLarge, Unreadable
from egressgate.proxy.content.strict_json import JsonObject, checked_object, checked_text, fold
from egressgate.proxy.policy.content_rules import OPEN_WEB, ModelApi, undated
from egressgate.proxy.policy.destination import Malformed, parse_host
from egressgate.proxy.policy.model_endpoints import EndpointAction, ModelEndpoint
from egressgate.proxy.policy.operations import Operation, OperationKind, fetch_of

MAX_TOKENS = 10**9
"""The most that one request is charged, whatever it asks for and whatever its response reports."""

MAX_OPERATIONS = 2000
_BYTES_IN_A_TOKEN = 4
_USUAL_OUTPUT = 4096
_TOKENS_IN_AN_IMAGE = 5000
"""Providers scale an image down, so a larger file costs no more than about this."""
_CLIENT_TOOLS = {
    ModelApi.ANTHROPIC: {
        *("custom", "bash", "text_editor", "computer", "memory", "wait", "browser_toolset", "computer_toolset"),
    },
    ModelApi.OPENAI: {
        *("function", "custom", "namespace", "computer", "computer_use_preview", "local_shell", "apply_patch"),
    },
}
_PARTS_OF_A_TOOL = frozenset(
    (
        *("function", "custom", "parameters", "input_schema", "output_schema", "format", "annotations", "configs"),
        *("environment", "cache_control", "prompt_cache_breakpoint"),
    )
)
"""Any other object in a client's tool is a hosted tool in Google's form, which gateways pass on: {googleSearch: {}}."""
_SWITCHES = {
    "mcp_servers": "mcp",
    "container": "code_execution",
    "web_search_options": OPEN_WEB,
    **{key: key for key in ("prompt", "plugins", "search_parameters", "data_sources")},
    **{key: key for key in ("enable_search", "preset", "user_config", "agent", "agent_reference")},
}
"""Keys of a request that turn on a hosted tool or stored settings, with the name that `hosted_tools` knows each by."""
_DATA = frozenset(
    (
        *("input_schema", "output_schema", "parameters", "schema", "json_schema", "input_examples", "metadata"),
        *("arguments", "citations", "annotations", "action", "actions", "results", "outputs", "tabs", "state_changes"),
        *("tool_choice", "logit_bias", "headers", "current_url", "format", "url_sources", "configs", "trigger"),
        *("error", "filters", "attributes", "svg_usage", "diagnostics", "classifier_context", "client_metadata"),
        "internal_chat_message_metadata_passthrough",
    )
)
"""What is below these keys is for the model to read, or is a record of what was done."""
_CALLS = ("tool_use", "server_tool_use", "mcp_tool_use")
_RESULTS = ("web_search_result", "web_fetch_result")
_MAY_BE_URLS = ("file_data", "file_id", "api_base")
_OTHER_MODEL_KEYS = ("engine", "deployment_id", "deployment_name", "azure_deployment", "model_id")
_FALLBACKS = ("fallbacks", "context_window_fallbacks", "content_policy_fallbacks", "context_window_fallback_dict")
_IDS = (
    *("file_id", "file_ids", "previous_response_id", "previous_message_id", "container_id", "vector_store_ids"),
    *("conversation", "container", "cached_content"),
)
_OBJECTS_WITH_AN_ID = ("conversation", "container", "audio", "voice")
LOADED_BY_ID = {
    "reasoning": "encrypted_content",
    "image_generation_call": "result",
    "web_search_call": "action",
    "file_search_call": "results",
    "code_interpreter_call": "container_id",
}
"""OpenAI loads an input item of one of these types from storage, unless the item has this key."""
_ITEM_KEYS = frozenset(("type", "id", *LOADED_BY_ID.values()))
_TOOL_UPDATES = frozenset(("replace", "add", "remove"))
_OUTPUT_LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
_CHOICES = ("n", "best_of")
_JUDGED = frozenset(
    (
        *("type", "model", "models", "tools", "definition", "allowed_domains", "filters", "external_web_access"),
        *("environment", "execution", "network_policy", "stream", "stream_options", "include_usage", "background"),
        *("requests", "params", *_SWITCHES, *_MAY_BE_URLS, *_OUTPUT_LIMITS, *_CHOICES),
        *("input", "items", "extra_body", "settings", "skill_id"),
        *(*_OTHER_MODEL_KEYS, *_FALLBACKS, *_IDS, *_OBJECTS_WITH_AN_ID),
    )
)
_OPTIONS = frozenset((*_SWITCHES, *_OTHER_MODEL_KEYS, *_FALLBACKS, "extra_body", "input", "items"))
_INERT = frozenset(("role", "content", "type", "text", "id", "name", "description", "tool_use_id", "messages"))
"""Nearly every key of a conversation is one of these, which ask for nothing."""
_MODEL = re.compile(r"(?!.*\.\.)[\w.:/@+~\[\]-]+", re.ASCII)
_SCHEME = re.compile(r"\s*[A-Za-z][A-Za-z0-9+.-]{0,30}:")


class ModelRequest:
    def __init__(self, api: ModelApi, endpoint: ModelEndpoint, body: bytes) -> None:
        self.value = checked_object(strict_json.load(body), "the request", _JUDGED)
        self.body = body
        """The bytes to send."""
        self._api, self._endpoint = api, endpoint
        self._found: dict[Operation, None] = {}
        for model in endpoint.models:
            self._add_model(model)
        self._found |= dict.fromkeys(endpoint.operations)
        for request in _requests_in(self.value, endpoint):
            if not (endpoint.models or endpoint.action is EndpointAction.STORAGE):
                self._add_model(request.get("model"))
            self._read_options(request)
            self._walk(request, None)
        if endpoint.action is EndpointAction.SEARCH:
            self._read_search(checked_object(self.value.get("settings") or {}, "`settings`", _JUDGED))
        is_long = len(body) > _BYTES_IN_A_TOKEN * _TOKENS_IN_AN_IMAGE
        images = _inline_images(api, self.value.get("messages") or self.value.get("input")) if is_long else ()
        self._saved_on_images = sum(max(len(each) // _BYTES_IN_A_TOKEN - _TOKENS_IN_AN_IMAGE, 0) for each in images)

    @property
    def operations(self) -> list[Operation]:
        return list(self._found)

    @property
    def is_stored(self) -> bool:
        """Return whether the provider will keep the response, so that a later request can name it."""
        if self._endpoint.action not in (EndpointAction.CHAT, EndpointAction.INFERENCE):
            return True
        if self._endpoint.action is EndpointAction.CHAT or "messages" in self.value:
            return bool(self.value.get("store") or self.value.get("thread"))
        return self.value.get("store") is not False or self.runs_in_background

    @property
    def runs_in_background(self) -> bool:
        """Return whether its usage comes later than its response. An image's `background` is only its colour."""
        is_asked = self.value.get("background") not in (None, False, "transparent", "opaque", "auto")
        return is_asked or self._endpoint.action is EndpointAction.BATCH

    @property
    def input_tokens(self) -> int:
        """Estimate its input from the bytes to send."""
        return len(self.body) // _BYTES_IN_A_TOKEN - self._saved_on_images

    @property
    def most_tokens(self) -> int:
        """Add to its input all the output that it allows."""
        # The older completions API answers each prompt of a list. A list of numbers is one prompt's tokens.
        prompts = sum(isinstance(each, str | list) for each in _list(self.value.get("prompt"))) or 1
        output = (self._largest(_OUTPUT_LIMITS) or _USUAL_OUTPUT) * (self._largest(_CHOICES) or 1) * prompts
        return min(self.input_tokens + output, MAX_TOKENS)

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

    def _read_options(self, request: JsonObject) -> None:
        """Read the keys that have their meaning only at the top of a request, or in what a gateway merges into it."""
        if _OPTIONS.isdisjoint(request):
            return
        for key, name in _SWITCHES.items():
            # In the older completions API, `prompt` is only text.
            if request.get(key) not in (None, []) and (key != "prompt" or isinstance(request[key], dict)):
                self._add(Operation(OperationKind.HOSTED_TOOL, name))
        for key in _OTHER_MODEL_KEYS:
            if request.get(key) is not None:
                self._add_model(request[key])
        for key in _FALLBACKS:
            self._read_fallbacks(request.get(key))
        if more := request.get("extra_body"):
            self._read_options(checked_object(more, "`extra_body`", _JUDGED))
        for item in (*_list(request.get("input")), *_list(request.get("items"))):
            if isinstance(item, dict):
                self._read_item(checked_object(item, "an input item", _ITEM_KEYS))

    def _read_search(self, settings: JsonObject) -> None:
        """Its commands name the pages to open, so nothing confines it but to use the provider's cache alone."""
        self._read_tool({"type": "web_search", "external_web_access": settings.get("external_web_access")})

    def _read_fallbacks(self, value: object) -> None:
        """A fallback is a model's name, another request, or a table from one model to its fallbacks."""
        if isinstance(value, list):
            for each in value:
                self._read_fallbacks(each)
        elif isinstance(value, dict):
            self._read_options(checked_object(value, "a fallback", _JUDGED))
            if "model" not in value:
                self._read_fallbacks([name for each in value.values() for name in _list(each) if isinstance(name, str)])
        elif isinstance(value, str):
            self._add_model(value)

    def _read_item(self, item: JsonObject) -> None:
        """Clients make up ids for the items that they send whole. Only an id in place of the content is stored."""
        kind = item.get("type")
        is_reference = kind == "item_reference" or (kind is None and not (item.get("role") and item.get("content")))
        if is_reference or (isinstance(kind, str) and kind in LOADED_BY_ID and not item.get(LOADED_BY_ID[kind])):
            self._add_id(item.get("id"))

    def _walk(self, value: Any, parent: str | None) -> None:
        if isinstance(value, list):
            for item in value:
                if isinstance(item, (dict, list)):
                    self._walk(item, parent)
            return
        if parent == "variables":  # A stored prompt's variables may have any names.
            self._walk(list(value.values()), None)
            return
        is_block = self._api is ModelApi.ANTHROPIC and parent == "content"
        kind = value.get("type") if is_block else None
        for key, item in value.items():
            if not (key in _DATA or (key == "input" and kind in _CALLS) or (key == "url" and kind in _RESULTS)):
                if key not in _INERT:
                    self._read_key(key, item)
                if isinstance(item, (dict, list)):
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
        elif key in _OBJECTS_WITH_AN_ID and isinstance(value, dict):
            self._add_id(checked_object(value, f"`{key}`", _ITEM_KEYS).get("id"))
        # The provider's own skills have plain names, such as pptx.
        elif key in _IDS or (key == "skill_id" and str(value).casefold().startswith("skill")):
            for each in _list(value):
                self._add_id(each)
        elif key in ("tools", "definition"):
            for tool in _tools_in(value):
                self._read_tool(checked_object(tool, "a tool", _JUDGED))
        elif key == "network_policy":
            policy = checked_object(value, "`network_policy`", _JUDGED)
            if policy.get("type") != "disabled":
                self._add_domains(policy)

    def _read_tool(self, tool: JsonObject) -> None:
        kind = "custom" if tool.get("type") is None else checked_text(tool["type"], "a tool's type")
        if undated(kind) in _CLIENT_TOOLS[self._api] or _is_set_to_run_on_the_client(kind, tool):
            for key, value in tool.items():
                fetches = fold(key).replace("_", "") == "urlcontext"
                if fetches or (isinstance(value, dict) and key not in _PARTS_OF_A_TOOL):
                    self._add(Operation(OperationKind.HOSTED_TOOL, checked_text(key, "a tool's key")))
                if fetches:
                    self._add_domains({})
            return
        self._add(Operation(OperationKind.HOSTED_TOOL, "mcp" if kind == "mcp_toolset" else kind))
        if "web_fetch" in kind:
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

    def _add_id(self, value: object) -> None:
        if value not in (None, ""):
            self._add(Operation(OperationKind.STORED_ID, checked_text(value, "a stored id")))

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
            raise ContentTooLarge(f"it names over {MAX_OPERATIONS:,} different URLs, tools, models and ids")


def _requests_in(value: JsonObject, endpoint: ModelEndpoint) -> Iterator[JsonObject]:
    """Yield the request, out of its wrapping if it has one, or each request of a batch."""
    if endpoint.action is EndpointAction.BATCH:
        for entry in _list(value.get("requests")):
            yield checked_object(checked_object(entry, "a batch's entry", _JUDGED).get("params"), "`params`", _JUDGED)
        return
    if endpoint.is_wrapped and endpoint.action is EndpointAction.COUNTING and "input" in value:
        value = checked_object(strict_json.load(_counted_by_bedrock(value)), "the request", _JUDGED)
    if endpoint.is_wrapped and "anthropic_version" not in value:
        raise Unreadable("it has no `anthropic_version`, so it is not in the form of Anthropic's API")
    yield value


def _counted_by_bedrock(value: JsonObject) -> bytes:
    match value:
        case {"input": {"invokeModel": {"body": str(body), **a}, **b}, **c} if not (a or b or c):
            with suppress(ValueError):
                return base64.b64decode(body, validate=True)
    raise Unreadable("its `input` is not an `invokeModel` with a body in base64")


def _tools_in(value: object) -> list[Any]:
    """Return the tools in a list or an update. An update's definitions are found where the walk reaches them."""
    if not (isinstance(value, dict) and value.keys() <= _TOOL_UPDATES):
        return _list(value)
    entries = [*_list(value.get("replace") or []), *_list(value.get("add") or [])]
    return [each for each in entries if not (isinstance(each, dict) and each.keys() <= {"definition", "reference"})]


def _names_a_url(key: str) -> bool:
    """Raise `Unreadable` for a key that a lenient parser would take for one that is judged."""
    folded = fold(key)
    if folded != key and folded in _JUDGED:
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
