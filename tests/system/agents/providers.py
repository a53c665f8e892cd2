"""Mocks of Anthropic and OpenAI: a model that follows a script, and the account routes and sign-ins around it.

The answers have the least that the real programs accept. A route that is not listed here gets 404.
"""

import json
import secrets
import time
from collections import deque
from dataclasses import dataclass, field
from typing import ClassVar
from urllib.parse import parse_qsl

import jwt

from tests.lab.origins import Handler, Web, server_context

INPUT, OUTPUT = 1000, 50
"""The tokens that every answer reports."""
ASIDE = "<summary>The story so far.</summary>"
"""The answer to a request that is no turn of the conversation, such as one for a title or a summary."""
FOUND = "Found in the index."


@dataclass
class Call:
    """A step in which the model calls one of the program's tools. Any other step is text, and ends the turn."""

    tool: str
    arguments: dict | str
    id: str = field(default_factory=lambda: secrets.token_hex(12))


@dataclass
class Grant:
    asked: dict
    access: str
    refresh: str


class Model:
    def __init__(self):
        self.script = deque()
        self.turns = []
        """The requests that were answered from the script."""
        self.asides = []

    def answer(self, asked, is_turn):
        (self.turns if is_turn else self.asides).append(asked)
        return self.script.popleft() if is_turn and self.script else ASIDE

    def last_turn(self):
        """Return the conversation as the model last saw it."""
        return json.dumps(self.turns[-1].get("messages") or self.turns[-1]["input"], ensure_ascii=False)

    def results(self):
        """Return what the model was told of its calls, in the last turn that it saw."""
        asked = self.turns[-1]
        blocks = (block for each in asked.get("messages", ()) for block in each["content"] if isinstance(block, dict))
        results = [block["content"] for block in blocks if block["type"] == "tool_result"]
        return "\n".join(map(str, results + [item["output"] for item in asked.get("input", ()) if "output" in item]))


class Provider(Web):
    """One server for all of a provider's hosts. Its `requests` have their `body` too."""

    def __init__(self, api, model, **options):
        self.model, self.grants = model, []
        self.settings = {}
        """What the account's organisation has set for Claude Code."""
        super().__init__(handler=api, tls=server_context(*api.hosts), **options)

    def sent_to(self, ending):
        return [seen for seen in self.requests if seen.path.partition("?")[0].endswith(ending)]

    def lifetime(self):
        """The first token is about to expire, so that the program has to refresh it."""
        return 86400 if self.grants else 10


class _Api(Handler):
    hosts: ClassVar[tuple]
    """The last is for telemetry."""
    routes: ClassVar[dict]
    """For each route, a JSON answer or the name of the method that answers."""

    def do_GET(self):
        seen = next(each for each in reversed(self.server.requests) if each.headers is self.headers)
        seen.body = body = b"".join(self.body()).decode()
        match self.routes.get(f"{self.command} {self.headers['Host']}{self.path.partition('?')[0]}"):
            case None:
                self.send_json({"error": {"type": "not_found_error", "message": "No such route"}}, 404)
            case str(method):
                getattr(self, method)(json.loads(body) if body.startswith("{") else dict(parse_qsl(body)))
            case value:
                self.send_json(value)

    do_POST = do_HEAD = do_GET

    def send_json(self, value, status=200):
        body = b"" if self.command == "HEAD" else json.dumps(value).encode()
        self.answer(body, status, **{"Content-Type": "application/json"})

    def send_events(self, events, end=""):
        names = (f"event: {event['type']}\n" if "type" in event else "" for event in events)
        text = "".join(f"{name}data: {json.dumps(event)}\n\n" for name, event in zip(names, events, strict=True))
        self.answer((text + end).encode(), **{"Content-Type": "text/event-stream"})


_EMAIL = "someone@corp.example"
_ACCOUNT = {"uuid": "11111111-1111-4111-8111-111111111111", "email": _EMAIL, "email_address": _EMAIL}
_ORGANIZATION = {"uuid": "22222222-2222-4222-8222-222222222222", "organization_type": "claude_max"}


class Anthropic(_Api):
    hosts = ("api.anthropic.com", "platform.claude.com", "http-intake.logs.us5.datadoghq.com")
    routes: ClassVar = {
        "POST api.anthropic.com/v1/messages": "create_message",
        "POST api.anthropic.com/v1/messages/count_tokens": {"input_tokens": INPUT},
        "GET api.anthropic.com/api/hello": {"message": "hello"},
        "GET api.anthropic.com/api/web/domain_info": {"can_fetch": True},
        "GET api.anthropic.com/api/claude_code/settings": "send_settings",
        "GET api.anthropic.com/api/claude_code/policy_limits": {"restrictions": {}},
        "GET api.anthropic.com/api/oauth/profile": {"account": _ACCOUNT, "organization": _ORGANIZATION},
        "GET api.anthropic.com/api/oauth/claude_cli/roles": {"organization_role": "user", "organization_name": "Acme"},
        "GET platform.claude.com/v1/oauth/hello": {"message": "hello"},
        "POST platform.claude.com/v1/oauth/token": "issue_token",
        "POST platform.claude.com/v1/oauth/token/revoke": {},
    }

    def send_settings(self, asked):
        self.send_json({"uuid": _ORGANIZATION["uuid"], "checksum": "sha256:0", "settings": self.server.settings})

    def issue_token(self, asked):
        access, refresh = (f"sk-ant-{kind}01-{secrets.token_urlsafe(71)}" for kind in ("oat", "ort"))
        tokens = {"access_token": access, "refresh_token": refresh, "expires_in": self.server.lifetime()}
        self.server.grants.append(Grant(asked, access, refresh))
        scope = "user:profile user:inference user:sessions:claude_code user:mcp_servers"
        self.send_json(tokens | {"scope": scope, "account": _ACCOUNT, "organization": _ORGANIZATION})

    def create_message(self, asked):
        is_claude_code = "claude-cli" in self.headers["User-Agent"]
        has_tools = any(tool["name"] == "Bash" for tool in asked.get("tools", ()))
        step = self.server.model.answer(asked, has_tools if is_claude_code else asked.get("stream"))
        if isinstance(step, Call):
            block, reason = {"type": "tool_use", "id": step.id, "name": step.tool, "input": {}}, "tool_use"
            delta = {"type": "input_json_delta", "partial_json": json.dumps(step.arguments)}
        else:
            block, reason, delta = {"type": "text", "text": ""}, "end_turn", {"type": "text_delta", "text": step}
        message = {"id": _new_id("msg"), "type": "message", "role": "assistant", "model": asked["model"], "content": []}
        message["usage"] = {"input_tokens": INPUT, "output_tokens": OUTPUT}
        if not asked.get("stream"):
            return self.send_json(message | {"content": [{"type": "text", "text": step}], "stop_reason": reason})
        thinking = {"type": "thinking", "thinking": "", "signature": ""}
        events = [
            {"type": "message_start", "message": message},
            {"type": "content_block_start", "index": 0, "content_block": thinking},
            {"type": "content_block_delta", "index": 0, "delta": {"type": "thinking_delta", "thinking": "Next."}},
            {"type": "content_block_delta", "index": 0, "delta": {"type": "signature_delta", "signature": _sealed()}},
            {"type": "content_block_stop", "index": 0},
            {"type": "content_block_start", "index": 1, "content_block": block},
            {"type": "content_block_delta", "index": 1, "delta": delta},
            {"type": "content_block_stop", "index": 1},
            {"type": "message_delta", "delta": {"stop_reason": reason}, "usage": {"output_tokens": OUTPUT}},
            {"type": "message_stop"},
        ]
        return self.send_events(events)


_WORKSPACE = {"id": "w-1", "workspace_backend_origin": "NO_CONSTRAINT", "account_routing_override": "NO_CONSTRAINT"}
_DEVICE = {"device_auth_id": "device-1", "user_code": "ABCD-1234", "interval": "1"}
_APPROVAL = {"authorization_code": "code-1", "code_challenge": "challenge", "code_verifier": "verifier"}


class OpenAI(_Api):
    hosts = ("api.openai.com", "chatgpt.com", "auth.openai.com", "ab.chatgpt.com")
    routes: ClassVar = {
        "POST api.openai.com/v1/chat/completions": "create_completion",
        "POST api.openai.com/v1/responses": "create_response",
        "POST api.openai.com/v1/alpha/search": {"output": FOUND},
        "POST chatgpt.com/backend-api/codex/responses": "create_response",
        "POST chatgpt.com/backend-api/codex/alpha/search": {"output": FOUND},
        "GET chatgpt.com/backend-api/codex/models": {"models": []},
        "GET chatgpt.com/backend-api/wham/config/bundle": {},
        "GET chatgpt.com/backend-api/wham/accounts/check": {"accounts": [_WORKSPACE]},
        "POST auth.openai.com/api/accounts/deviceauth/usercode": _DEVICE,
        "POST auth.openai.com/api/accounts/deviceauth/token": _APPROVAL,
        "POST auth.openai.com/oauth/token": "issue_token",
        "POST auth.openai.com/oauth/revoke": {},
    }

    def issue_token(self, asked):
        account = {"chatgpt_account_id": _WORKSPACE["id"], "chatgpt_user_id": "user-1", "chatgpt_plan_type": "business"}
        claims = {"email": _EMAIL, "https://api.openai.com/auth": account}
        access = jwt.encode(claims | {"exp": int(time.time()) + self.server.lifetime()}, secrets.token_hex(32))
        self.server.grants.append(grant := Grant(asked, access, f"rt_{secrets.token_urlsafe(64)}"))
        self.send_json({"id_token": access, "access_token": access, "refresh_token": grant.refresh})

    def create_response(self, asked):
        is_compaction = asked["input"][-1].get("type") == "compaction_trigger"
        step = self.server.model.answer(asked, not is_compaction and "format" not in asked.get("text", {}))
        if is_compaction:
            item = {"type": "compaction", "id": _new_id("cmp"), "encrypted_content": _sealed()}
        elif not isinstance(step, Call):
            content = [{"type": "output_text", "text": step}]
            item = {"type": "message", "id": _new_id("msg"), "role": "assistant", "content": content}
        else:
            item = {"type": "custom_tool_call", "id": _new_id("ctc"), "call_id": step.id, "name": step.tool}
            item["input"] = step.arguments
        reasoning = {"type": "reasoning", "id": _new_id("rs"), "summary": [], "encrypted_content": _sealed()}
        response = {"id": _new_id("resp")}
        usage = {"input_tokens": INPUT, "output_tokens": OUTPUT, "total_tokens": INPUT + OUTPUT}
        events = [
            {"type": "response.created", "response": response},
            {"type": "response.output_item.done", "item": reasoning},
            {"type": "response.output_item.done", "item": item},
            {"type": "response.completed", "response": response | {"usage": usage}},
        ]
        self.send_events(events)

    def create_completion(self, asked):
        message = {"role": "assistant", "content": self.server.model.answer(asked, asked.get("stream"))}
        whole = {"id": _new_id("chatcmpl"), "created": 1, "model": asked["model"]}
        choice = {"index": 0, "finish_reason": "stop"}
        usage = {"prompt_tokens": INPUT, "completion_tokens": OUTPUT, "total_tokens": INPUT + OUTPUT}
        if not asked.get("stream"):
            return self.send_json(whole | {"choices": [choice | {"message": message}], "usage": usage})
        events = [whole | {"choices": [choice | {"delta": message}]}]
        if asked.get("stream_options", {}).get("include_usage"):
            events.append(whole | {"choices": [], "usage": usage})
        return self.send_events(events, "data: [DONE]\n\n")


def _new_id(kind):
    return f"{kind}_{secrets.token_hex(12)}"


def _sealed():
    """Return what stands for signed or encrypted reasoning."""
    return secrets.token_urlsafe(300)
