"""Content rules: which operations a rule allows in one protocol. What is not listed is refused."""

import fnmatch
import re
from collections.abc import Iterable
from enum import StrEnum, auto
from functools import lru_cache
from typing import ClassVar
from urllib.parse import quote

from msgspec import Struct

from egressgate.proxy.common.text import printable
from egressgate.proxy.policy.operations import Operation, OperationKind
from egressgate.proxy.policy.request_rules import RequestPattern, Segments, parse_request_pattern

type Names = tuple[str, ...]

OPEN_WEB = "open_web"
"""This stands among the hosted tools for a provider's fetching any URL at all."""
_CONTAINED_TOOLS = re.compile(
    r"code_execution|code_interpreter|file_search|image_generation|tool_search.*|web_fetch|mcp"
)
"""These hosted tools stay with the provider, or reach only the URLs and domains that their request names."""
_DATED = re.compile(r"_20\d\d_?\d\d_?\d\d\Z")
_FETCH_ROUTES = (
    *("GET {}/info/refs", "POST {}/git-upload-pack", "POST {}/git-receive-pack"),
    *("POST {}/info/lfs/objects/batch", "POST {}/info/lfs/locks/verify"),
    *("GET {}/info/lfs/objects/*", "GET {}/gitlab-lfs/objects/*"),
)
"""A push is among these even if none is allowed, so that git can be told which ref was refused."""
_UPLOAD_ROUTES = ("PUT {}/info/lfs/objects/*/**", "PUT {}/gitlab-lfs/objects/*/*", "POST {}/info/lfs/verify")


class ModelApi(StrEnum):
    ANTHROPIC = auto()
    OPENAI = auto()


_FIRST_MODEL_ROUTES = {
    ModelApi.ANTHROPIC: ("POST /v1/messages", "POST /v1/messages/count_tokens"),
    ModelApi.OPENAI: (
        *("POST /v1/chat/completions", "POST /v1/responses"),
        *("POST /v1/responses/compact", "POST /v1/responses/input_tokens"),
    ),
}
"""A policy's digest has these for the standard routes, so new ones go in the next table."""
_VERTEX_MODEL = "/v1/projects/*/locations/*/publishers/anthropic/models/*"
_MORE_MODEL_ROUTES = {
    ModelApi.ANTHROPIC: (
        "GET /v1/models/**",
        *(f"POST /model/**/{route}" for route in ("invoke", "invoke-with-response-stream", "count-tokens")),
        *(f"POST {_VERTEX_MODEL}:rawPredict", f"POST {_VERTEX_MODEL}:streamRawPredict"),
    ),
    ModelApi.OPENAI: (
        "GET /v1/models/**",
        *("POST /openai/deployments/*/chat/completions", "POST /openai/v1/chat/completions"),
        *("POST /v1/alpha/search", "POST /backend-api/codex/alpha/search"),
        *(
            f"POST {prefix}/responses{route}"
            for prefix in ("/openai", "/openai/v1", "/backend-api/codex")
            for route in ("", "/compact")
        ),
    ),
}
_TOOLS_IN_A_NAME = {
    OPEN_WEB: re.compile(
        r"[:-]online\b|-search-(?:preview|api)|deep-?research|(?:\A|/)(?:sonar|perplexity/|compound)", re.IGNORECASE
    ),
    "preset": re.compile("@preset/", re.IGNORECASE),
}
"""Some models always search the web, and some names bring in a gateway's stored settings."""


class ContentRule(Struct, frozen=True, tag_field="content"):
    key: ClassVar[str]
    """Its key in a rule."""
    lists: ClassVar[dict[OperationKind, str]]
    """The key of the list that can allow each kind of operation."""

    def own_requests(self) -> tuple[RequestPattern, ...]:
        """Return the protocol's own requests, which are all that a rule with no `requests` allows."""
        raise NotImplementedError

    def requests_in_digest(self) -> tuple[RequestPattern, ...]:
        """Return what stands for `own_requests` in a policy's digest, which must not change when those grow."""
        return self.own_requests()

    @property
    def protocol(self) -> str:
        """Name the way in which it reads requests."""
        return self.key

    @property
    def scope(self) -> str:
        """Describe `own_requests` for a refusal."""
        return f"{', '.join(map(str, self.own_requests()))}. For other routes, give it `requests`"

    def listed(self, kind: OperationKind) -> Names:
        return getattr(self, self.lists[kind]) if kind in self.lists else ()

    def allows(self, operation: Operation) -> bool:
        """Return whether the operation may go ahead, at once or after an approval."""
        return _fits_name(operation.name, self.listed(operation.kind))

    def asks(self, operation: Operation) -> bool:
        """Return whether an operation that is allowed must wait for an approval."""
        return False

    def advice(self, operation: Operation) -> str:
        if key := self.lists.get(operation.kind):
            return f"If it is needed, add it to `{key}` under `{self.key}`."
        return f"No list under `{self.key}` can allow that."

    def __str__(self) -> str:
        values = ((name, getattr(self, name)) for name in self.__struct_fields__)
        shown = (
            (name, f"[{', '.join(value)}]" if isinstance(value, tuple) else value) for name, value in values if value
        )
        return f"{self.key}: {{{', '.join(f'{name}: {value}' for name, value in shown)}}}"


class GitRule(ContentRule, frozen=True):
    key = "git"
    lists: ClassVar[dict[OperationKind, str]] = {
        OperationKind.FETCH: "repos",
        OperationKind.PUSH: "push",
        OperationKind.DELETE: "push",
        OperationKind.PUSH_OPTION: "push_options",
    }
    repos: Names
    push: Names = ()
    delete: bool = False
    push_options: Names = ()

    @lru_cache(maxsize=1024)  # noqa: B019 - A rule is a small value.
    def own_requests(self) -> tuple[RequestPattern, ...]:
        folders = [quote("/".join(path_pattern(repo).segments), safe="/*+@") for repo in self.repos]
        folders += [f"{folder}.git" for folder in folders if not folder.endswith("*")]
        routes = (*_FETCH_ROUTES, *(_UPLOAD_ROUTES if self.push else ()))
        return _patterns(route.format(f"/{folder}") for folder in folders for route in routes)

    @property
    def scope(self) -> str:
        return f"git's own requests, for these `repos`: {printable(', '.join(self.repos))}"

    def allows(self, operation: Operation) -> bool:
        if operation.repository is not None and not _fits_path(operation.repository, self.repos):
            return False
        if operation.kind is OperationKind.PUSH_OPTION:
            return _fits_name(operation.name, self.push_options)
        if operation.kind is OperationKind.PUSH and not operation.name:  # An LFS upload names no ref.
            return bool(self.push)
        may_be_done = self.delete or operation.kind is not OperationKind.DELETE
        return may_be_done and _fits_path(operation.name, self.listed(operation.kind))

    def advice(self, operation: Operation) -> str:
        if operation.kind is OperationKind.DELETE and not self.delete:
            return "If it is needed, set `delete: true` under `git`."
        return super().advice(operation)


class GraphqlRule(ContentRule, frozen=True):
    key = "graphql"
    lists: ClassVar[dict[OperationKind, str]] = {
        OperationKind.QUERY: "query",
        OperationKind.MUTATION: "mutation",
        OperationKind.OWN_MUTATION: "own",
        OperationKind.FIELD: "deny",
    }
    query: Names = ()
    mutation: Names = ()
    own: Names = ()
    """Mutations that may change only what the agent created, each as MUTATION.ARGUMENT."""
    deny: Names = ()

    def own_requests(self) -> tuple[RequestPattern, ...]:
        return _patterns(["GET,POST /graphql"])

    def id_arguments(self, mutation: str) -> list[str]:
        """Return the arguments in which `own` expects a mutation to name what it changes."""
        return [each.partition(".")[2] for each in self.own if each.startswith(f"{mutation}.")]

    def allows(self, operation: Operation) -> bool:
        if operation.kind is OperationKind.FIELD:
            return not super().allows(operation)
        is_own = operation.kind is OperationKind.OWN_MUTATION
        return super().allows(operation) or (is_own and _fits_name(operation.name.partition(".")[0], self.mutation))

    def advice(self, operation: Operation) -> str:
        if operation.kind is OperationKind.FIELD:
            return "It is listed in `deny` under `graphql`. Leave that field out of the query."
        if operation.kind is OperationKind.MUTATION and self.id_arguments(operation.name):
            return "It may change only what this agent created. To allow more, add it to `mutation` under `graphql`."
        return super().advice(operation)


class McpRule(ContentRule, frozen=True):
    key = "mcp"
    lists: ClassVar[dict[OperationKind, str]] = {
        OperationKind.TOOL: "tools",
        OperationKind.RESOURCE: "resources",
        OperationKind.PROMPT: "prompts",
    }
    tools: Names = ()
    ask: Names = ()
    resources: Names = ()
    prompts: Names = ()

    def own_requests(self) -> tuple[RequestPattern, ...]:
        return _patterns(["GET,POST,DELETE /mcp", "GET,POST,DELETE /mcp/", "POST /"])

    def listed(self, kind: OperationKind) -> Names:
        return (*self.tools, *self.ask) if kind is OperationKind.TOOL else super().listed(kind)

    def asks(self, operation: Operation) -> bool:
        # A server may ignore case, so `tools: ["*"]` must not let DEPLOY past `ask: [deploy]`.
        is_tool = operation.kind is OperationKind.TOOL
        return is_tool and _fits_name(operation.name.casefold(), tuple(map(str.casefold, self.ask)))


class ModelRule(ContentRule, frozen=True):
    key = "model"
    lists: ClassVar[dict[OperationKind, str]] = {
        OperationKind.MODEL: "models",
        OperationKind.HOSTED_TOOL: "hosted_tools",
        OperationKind.STORED_ID: "shared_ids",
    }
    api: ModelApi
    models: Names
    hosted_tools: Names = ()
    shared_ids: bool = False
    """Whether a request may name stored files and responses that this agent was not given."""

    @property
    def protocol(self) -> str:
        return f"{self.api}'s API"

    @lru_cache(maxsize=1024)  # noqa: B019 - A rule is a small value.
    def own_requests(self) -> tuple[RequestPattern, ...]:
        return _patterns((*_FIRST_MODEL_ROUTES[self.api], *_MORE_MODEL_ROUTES[self.api]))

    def requests_in_digest(self) -> tuple[RequestPattern, ...]:
        return self.own_requests()[: len(_FIRST_MODEL_ROUTES[self.api])]

    @property
    def scope(self) -> str:
        routes = ", ".join(_FIRST_MODEL_ROUTES[self.api])
        return f"{routes}, their cloud forms, and GET /v1/models. For other routes, give it `requests`"

    def listed(self, kind: OperationKind) -> Names:
        return ("*",) * self.shared_ids if kind is OperationKind.STORED_ID else super().listed(kind)

    def allows(self, operation: Operation) -> bool:
        is_tool = operation.kind is OperationKind.HOSTED_TOOL
        is_listed = super().allows(operation) or (is_tool and _fits_name(undated(operation.name), self.hosted_tools))
        return is_listed and not self._unlisted_tool_of(operation)

    def _unlisted_tool_of(self, operation: Operation) -> str | None:
        """Return a hosted tool that comes with a model, and that the rule does not allow."""
        if operation.kind is not OperationKind.MODEL:
            return None
        tools = (tool for tool, sign in _TOOLS_IN_A_NAME.items() if sign.search(operation.name))
        return next((tool for tool in tools if not _fits_name(tool, self.hosted_tools)), None)

    def reaches_out(self, operation: Operation) -> bool:
        """Return whether this is a hosted tool that may send data to hosts which the request does not name.

        OpenAI's search is not one: unless it keeps to the provider's own index, it comes with domains or `open_web`.
        """
        name = undated(operation.name)
        is_contained = _CONTAINED_TOOLS.fullmatch(name) or (name == "web_search" and self.api is ModelApi.OPENAI)
        return operation.kind is OperationKind.HOSTED_TOOL and not is_contained

    def advice(self, operation: Operation) -> str:
        if super().allows(operation) and (tool := self._unlisted_tool_of(operation)):
            return f"That model comes with the hosted tool {tool}. Choose another, or add {tool} to `hosted_tools`."
        if operation.kind is OperationKind.STORED_ID:
            fix = "If agents are to share what is stored there, set `shared_ids: true` under `model`."
            return f"An agent may name only the ids that the provider gave it. {fix}"
        if operation.kind is OperationKind.URL:
            return "The provider would fetch that URL, and this agent may not. Send the content itself, or allow it."
        if operation.kind is OperationKind.DOMAIN:
            return "The provider could fetch any URL in or below that domain, and this agent may not."
        if operation == Operation(OperationKind.HOSTED_TOOL, OPEN_WEB):
            return f"Give the tool `allowed_domains` that this agent may reach, or add {OPEN_WEB} to `hosted_tools`."
        return super().advice(operation)


CONTENT_RULES: tuple[type[ContentRule], ...] = (GitRule, GraphqlRule, McpRule, ModelRule)


def undated(tool: str) -> str:
    """Return a hosted tool's type without its version, as web_search for web_search_20250305."""
    return _DATED.sub("", tool)


@lru_cache(maxsize=1024)
def path_pattern(text: str) -> RequestPattern:
    """Return the pattern for repositories or refs. A final ** stands for at least one segment."""
    segments: Segments = tuple(text.split("/"))
    return RequestPattern((), (*segments, "*") if segments[-1] == "**" else segments)


def _fits_path(name: str, patterns: Iterable[str]) -> bool:
    segments = tuple(name.split("/"))
    return any(path_pattern(pattern).covers_path(segments) for pattern in patterns)


def _fits_name(name: str, patterns: Names) -> bool:
    return _any_of(patterns).match(name) is not None


@lru_cache(maxsize=1024)
def _any_of(patterns: Names) -> re.Pattern[str]:
    """In a name, * stands for anything, slashes included. No other character is special, and a name is never empty."""
    choices = [fnmatch.translate(each.replace("[", "[[]").replace("?", "[?]")) for each in patterns]
    return re.compile(f"(?s:(?=.))(?:{'|'.join(choices) or '(?!)'})")


def _patterns(texts: Iterable[str]) -> tuple[RequestPattern, ...]:
    return tuple(map(parse_request_pattern, texts))
