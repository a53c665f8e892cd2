"""The presets for model providers, for the coding agents that call them, and for reading the public web.

An agent's routes are those that the real program asks for in tests/system/agents. Its preset serves both a key and a
subscription, which `egressgate agent` tells apart by the identity that it gives the sandbox. The rules for a
subscription come first, and add no credential. The provider sees all that an agent reads, so its rules tolerate the
taint `private`.
"""

from egressgate.review.editing import Addition

_ANTHROPIC = Addition(
    [
        """\
# Inference alone: no files, batches or hosted tools, and no URL that the agent may not reach itself.
# `hosted_tools: [web_search]` would let it search the web, and so send its queries to a search engine.
# List fewer `models` if you like, and add a budget with: limits: {tokens: 2000000/day}
- id: anthropic
  host: api.anthropic.com
  purpose: model provider
  model: {api: anthropic, models: ["*"], hosted_tools: []}
  credential: {secret: anthropic, header: X-Api-Key, placeholder: ANTHROPIC_API_KEY}
  scan: redact
  tolerates: [private]
"""
    ],
    [
        '{deny: "https://api.anthropic.com/v1/files", method: POST}',
        '{deny: api.anthropic.com, operation: "hosted_tool:web_fetch"}',
        '{allow: "https://api.anthropic.com/v1/messages", method: POST}',
    ],
    (("anthropic", "ANTHROPIC_API_KEY"),),
)
_OPENAI = Addition(
    [
        """\
# Inference, and searches of the provider's own index. No files, batches or other hosted tools, no search of the live
# web, and no URL that the agent may not reach itself.
# List fewer `models` if you like, and add a budget with: limits: {tokens: 2000000/day}
- id: openai
  host: api.openai.com
  purpose: model provider
  model: {api: openai, models: ["*"], hosted_tools: [web_search]}
  credential: {secret: openai, header: Authorization, placeholder: OPENAI_API_KEY}
  scan: redact
  tolerates: [private]
"""
    ],
    [
        '{deny: "https://api.openai.com/v1/files", method: POST}',
        '{deny: api.openai.com, operation: "hosted_tool:open_web"}',
        '{allow: "https://api.openai.com/v1/responses", method: POST}',
    ],
    (("openai", "OPENAI_API_KEY"),),
)

_CLAUDE_CODE = Addition(
    [
        """\
# With a subscription, Claude Code signs in by itself, and its sandbox holds the token.
- id: claude-code-subscription
  host: api.anthropic.com
  purpose: model provider, with a subscription
  agents: ["claude.subscription-*"]
  model: {api: anthropic, models: ["*"], hosted_tools: []}
  scan: redact
  tolerates: [private]
""",
        """\
# Reads alone. Other routes of the account make API keys, upload files and start sessions on other machines.
- id: claude-code-account
  host: api.anthropic.com
  purpose: the subscription's account and settings
  agents: ["claude.subscription-*"]
  requests:
    - GET /api/oauth/profile
    - GET /api/oauth/claude_cli/roles
    - GET /api/claude_code/settings
    - GET /api/claude_code/policy_limits
  scan: redact
  tolerates: [private]
""",
        """\
- id: claude-code-sign-in
  host: platform.claude.com
  purpose: sign in to a subscription, stay signed in, and sign out
  agents: ["claude.subscription-*"]
  requests: ["POST /v1/oauth/token", "POST /v1/oauth/token/revoke"]
  scan: redact
  tolerates: [private]
""",
        *_ANTHROPIC.rules,  # A refused route names the first rule, and its command lends it that rule's key.
        """\
- id: claude-code
  host: api.anthropic.com
  purpose: Claude Code's check of its connection, and WebFetch's check of a domain
  requests: ["GET /api/hello", "GET /api/web/domain_info"]
  scan: redact
  tolerates: [private]
""",
        """\
- id: claude-code-first-start
  host: platform.claude.com
  purpose: Claude Code's check of its connection, at its first start
  requests: ["GET /v1/oauth/hello"]
  tolerates: [private]
""",
        """\
- id: claude-code-settings
  host: api.anthropic.com
  purpose: the settings that the key's organisation manages
  requests: ["GET /api/claude_code/settings", "GET /api/claude_code/policy_limits"]
  credential: {secret: anthropic, header: X-Api-Key, placeholder: ANTHROPIC_API_KEY}
  scan: redact
  tolerates: [private]
""",
    ],
    [
        *_ANTHROPIC.tests,
        '{deny: "https://platform.claude.com/v1/oauth/token", method: POST}',
        '{allow: "https://platform.claude.com/v1/oauth/token", method: POST, agent: claude.subscription-app}',
        '{deny: "https://api.anthropic.com/api/oauth/claude_cli/create_api_key", method: POST,'
        " agent: claude.subscription-app}",
    ],
    _ANTHROPIC.secrets,
    [
        """\
- hosts: [http-intake.logs.us5.datadoghq.com, browser-intake-us5-datadoghq.com]
  purpose: Claude Code's telemetry
  quiet: true
"""
    ],
)
_CODEX = Addition(
    [
        """\
# With a subscription, Codex signs in by itself, and its sandbox holds the token.
- id: codex
  host: chatgpt.com
  purpose: model provider, with a subscription
  agents: ["codex.subscription-*"]
  requests: ["POST /backend-api/codex/responses", "POST /backend-api/codex/alpha/search"]
  model: {api: openai, models: ["*"], hosted_tools: [web_search]}
  scan: redact
  tolerates: [private]
""",
        """\
# Reads alone. Other routes of the account start tasks on other machines, and reach its connected services.
- id: codex-account
  host: chatgpt.com
  purpose: the subscription's account, models and limits
  agents: ["codex.subscription-*"]
  requests:
    - GET /backend-api/codex/models
    - GET /backend-api/wham/accounts/check
    - GET /backend-api/wham/config/bundle
    - GET /backend-api/wham/rate-limit-reset-credits
    - GET /backend-api/wham/security-setup
    - GET /backend-api/wham/settings/user
    - GET /backend-api/wham/usage
  scan: redact
  tolerates: [private]
""",
        """\
- id: codex-sign-in
  host: auth.openai.com
  purpose: sign in to a subscription, stay signed in, and sign out
  agents: ["codex.subscription-*"]
  requests:
    - POST /api/accounts/deviceauth/usercode
    - POST /api/accounts/deviceauth/token
    - POST /oauth/token
    - POST /oauth/revoke
  scan: redact
  tolerates: [private]
""",
        """\
- id: codex-announcements
  host: raw.githubusercontent.com
  purpose: the one file that Codex reads at each start
  requests: ["GET /openai/codex/main/announcement_tip.toml"]
""",
        *_OPENAI.rules,
    ],
    [
        *_OPENAI.tests,
        '{deny: "https://chatgpt.com/backend-api/codex/responses", method: POST}',
        '{allow: "https://chatgpt.com/backend-api/codex/responses", method: POST, agent: codex.subscription-app}',
        '{deny: "https://chatgpt.com/backend-api/wham/tasks", method: POST, agent: codex.subscription-app}',
    ],
    _OPENAI.secrets,
    ["- host: ab.chatgpt.com\n  purpose: Codex's telemetry\n  quiet: true\n"],
)
_AIDER = Addition(
    [
        """\
- id: aider
  host: raw.githubusercontent.com
  purpose: Aider's list of the models' prices and limits
  requests: ["GET /BerriAI/litellm/main/model_prices_and_context_window.json"]
"""
    ],
    [],
)

PRESETS = {
    "openai": _OPENAI,
    "anthropic": _ANTHROPIC,
    "claude-code": _CLAUDE_CODE,
    "codex": _CODEX,
    "aider": _AIDER,
    "web": Addition(
        [
            """\
# Reads of every public name that no other rule names. Even a read can carry data out in its URL, so give each rule
# that leads to private data a `taint`. An agent that has used such a rule then loses this one.
- id: web
  host: "*"
  public: true
  ports: [80, 443]
  purpose: read documentation and search results
  requests: ["GET,HEAD /**"]
  scan: secrets
"""
        ],
        ['{deny: "https://unlisted.example/", method: POST}'],
    ),
}
