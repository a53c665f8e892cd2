"""The endpoints of the models' APIs that a `model` rule can read, and what a request's head alone asks of one.

The decision and the filter both use this table, so `explain` agrees with the proxy. What it lacks is refused. An
endpoint is known by the end of its path, since clouds and the servers that copy an API put it below any prefix.
"""

import re
from collections.abc import Iterable
from enum import Enum, auto
from functools import lru_cache
from urllib.parse import parse_qsl, unquote

from msgspec import Struct
from msgspec.structs import replace

from egressgate.proxy.policy.content_rules import ModelApi
from egressgate.proxy.policy.operations import Operation, OperationKind
from egressgate.proxy.policy.request_rules import Ambiguous, HttpRequest, RequestPattern, parse_request_pattern

EVERY_ID = "*"
"""A request for a list of what is stored stands for this id, which no agent is given."""


class EndpointAction(Enum):
    CHAT = auto()
    """OpenAI's chat and completions, whose streams give their usage only if asked to."""
    INFERENCE = auto()
    COUNTING = auto()
    """It is judged as inference is, and uses no tokens."""
    BATCH = auto()
    SEARCH = auto()
    """Codex's web search, which is the hosted tool at an endpoint of its own."""
    STORAGE = auto()
    """It makes or changes something stored, such as a conversation. Its JSON is judged, and needs no model."""
    TRANSFER = auto()
    """It reads, deletes or uploads. It can neither run a model nor have a URL fetched, so only its head is judged."""


class ModelEndpoint(Struct, frozen=True):
    action: EndpointAction
    models: tuple[str, ...] = ()
    """Those that the head names."""
    stored_id: str | None = None
    """The id in the path."""
    gives_ids: bool = True
    """False if the client could choose the ids in the response, as it can those in a file that it downloads."""
    is_wrapped: bool = False
    """Whether this is Bedrock's or Vertex's endpoint, which hands the body to any vendor's model."""

    @property
    def uses_tokens(self) -> bool:
        return self.action in (EndpointAction.CHAT, EndpointAction.INFERENCE, EndpointAction.BATCH)

    @property
    def operations(self) -> tuple[Operation, ...]:
        ids = [Operation(OperationKind.STORED_ID, self.stored_id)] if self.stored_id else []
        return (*(Operation(OperationKind.MODEL, name) for name in self.models), *ids)


def _table(endings: dict[str, ModelEndpoint]) -> list[tuple[re.Pattern[str], ModelEndpoint]]:
    return [(re.compile(rf"/(?:{ending})\Z", re.IGNORECASE), endpoint) for ending, endpoint in endings.items()]


_ID = "(?P<id>[^/]+)"
_COMMON = {
    "(?:chat/)?completions": ModelEndpoint(EndpointAction.CHAT),
    "messages|responses|embeddings|moderations|images/generations|audio/speech": ModelEndpoint(
        EndpointAction.INFERENCE
    ),
    "responses/compact": ModelEndpoint(EndpointAction.INFERENCE, gives_ids=False),  # Its response repeats its input.
    "messages/count_tokens|responses/input_tokens": ModelEndpoint(EndpointAction.COUNTING, gives_ids=False),
    f"(?:responses|batches|uploads)/{_ID}/(?:cancel|complete)": ModelEndpoint(EndpointAction.STORAGE),
    f"(?:conversations|vector_stores|containers)(?:/{_ID}(?:/[^/]+){{0,3}})?": ModelEndpoint(EndpointAction.STORAGE),
    "alpha/search": ModelEndpoint(EndpointAction.SEARCH, gives_ids=False),
    "uploads": ModelEndpoint(EndpointAction.STORAGE),
    f"(?:uploads|skills)/{_ID}/(?:parts|versions)|files|skills": ModelEndpoint(EndpointAction.TRANSFER),
}
_VERTEX = "publishers/anthropic/models"
_ANTHROPIC = {
    "messages/batches": ModelEndpoint(EndpointAction.BATCH),
    "invoke|invoke-with-response-stream": ModelEndpoint(EndpointAction.INFERENCE, is_wrapped=True),
    f"count-tokens|{_VERTEX}/count-tokens:rawPredict": ModelEndpoint(
        EndpointAction.COUNTING, gives_ids=False, is_wrapped=True
    ),
    f"{_VERTEX}/(?P<model>[^/]+):(?:stream)?rawPredict": ModelEndpoint(EndpointAction.INFERENCE, is_wrapped=True),
}
_POSTED = {ModelApi.ANTHROPIC: _table(_ANTHROPIC | _COMMON), ModelApi.OPENAI: _table(_COMMON)}
ENDINGS = (
    *("messages", "completions", "responses", "embeddings", "moderations", "images/generations", "audio/speech"),
    *("responses/compact", "messages/count_tokens", "responses/input_tokens", "messages/batches", "alpha/search"),
    *("invoke", "invoke-with-response-stream", "count-tokens", f"{_VERTEX}/any:rawPredict"),
    *("files", "uploads", "uploads/any/parts", "responses/any/cancel", "conversations", "conversations/any/items"),
)
"""Examples of those endings, for `explain` and `diff`, which must make up requests that a rule can read."""
_MODEL_IN_PREFIX = re.compile(r"/(?:deployments|engines|model)/(.+)", re.IGNORECASE)
_STORED = re.compile(
    "/(?:files|uploads|responses|completions|conversations|vector_stores|containers|batches|skills|videos"
    rf"|threads|assistants|agents|sessions|memory_stores|vaults)(?:\.\w+)?(?:/{_ID}|\Z)",
    re.IGNORECASE,
)
_MODEL_HEADERS = ("azureml-model-deployment", "x-ms-model-mesh-model-name", "x-ms-oai-image-generation-deployment")


def endpoint_of(api: ModelApi, request: HttpRequest) -> ModelEndpoint | None:
    """Return None if the rule cannot read the request. Raise `Ambiguous` if origins could differ on its endpoint."""
    readings = request.readings()
    if len(readings.methods) > 1:
        raise Ambiguous("it overrides its method")
    paths = {"/" + "/".join(filter(None, map(str.strip, path))) for path in readings.paths}
    if request.method == "POST":
        endpoint, *others = {_posted_to(api, path) for path in paths}
    else:
        endpoint, *others = {None if request.has_body else _without_body(request.method, path) for path in paths}
    if others:
        raise Ambiguous("its path could lead to more than one endpoint")
    if endpoint and endpoint.action is not EndpointAction.TRANSFER and (more := _models_beside_path(request)):
        return replace(endpoint, models=(*endpoint.models, *more))
    return endpoint


def readable_requests(patterns: Iterable[RequestPattern]) -> list[RequestPattern]:
    """Return patterns that tell what a rule can read from what it cannot, where these leave the endpoint open."""
    if not any("*" in each.path for each in patterns if each.methods != ("GET",)):
        return []
    return [*map(parse_request_pattern, (*(f"POST /**/{ending}" for ending in ENDINGS), "DELETE /**/files/any"))]


def is_websocket(request: HttpRequest) -> bool:
    return "websocket" in [value.lower() for name, value in request.headers if name.lower() == "upgrade"]


@lru_cache(maxsize=256)
def _posted_to(api: ModelApi, path: str) -> ModelEndpoint | None:
    if "/threads/" in path.casefold():  # An assistant's thread has `messages` too.
        return None
    for ending, endpoint in _POSTED[api]:
        if match := ending.search(path):
            if endpoint.action in (EndpointAction.STORAGE, EndpointAction.TRANSFER) and _STORED.search(
                path, 0, match.start()
            ):
                return None  # These files belong to something else, such as a hosted agent.
            named, in_prefix = match.groupdict(), _MODEL_IN_PREFIX.search(path, 0, match.start())
            models = filter(None, (named.get("model"), in_prefix and in_prefix[1]))
            return replace(endpoint, models=tuple(models), stored_id=named.get("id"))
    return None


def _without_body(method: str, path: str) -> ModelEndpoint | None:
    stored = _STORED.search(path)
    if method not in ("GET", "HEAD") and not (stored and method == "DELETE"):
        return None
    is_response = bool(stored and stored["id"] and path.endswith(f"/responses/{stored['id']}") and method == "GET")
    return ModelEndpoint(
        EndpointAction.TRANSFER, stored_id=stored and (stored["id"] or EVERY_ID), gives_ids=is_response
    )


def _models_beside_path(request: HttpRequest) -> list[str]:
    """Return the models in the query, where LiteLLM reads one, and in Azure's headers."""
    query = request.target.partition("?")[2]
    parameters = parse_qsl(query.replace(";", "&")) if "model" in unquote(query).lower() else []
    in_query = [value for name, value in parameters if name.lower() == "model"]
    return in_query + [value for name, value in request.headers if name.lower() in _MODEL_HEADERS]
