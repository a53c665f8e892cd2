"""The rules that `egressgate allow` writes. They are plain text, for their owner to read and change afterwards."""

import json
import re
from string import Template
from typing import NamedTuple

from egressgate.proxy.common.errors import SetupError


class Addition(NamedTuple):
    rules: list[str]
    """Entries for `allow`, each with the comments above it."""
    tests: list[str]
    """Entries for `tests`, each on one line."""
    secrets: tuple[tuple[str, str], ...] = ()
    """The secrets that the rules add, each with the variable that it usually comes from."""


_REPOSITORY = re.compile(r"(?:https://github\.com/)?([A-Za-z0-9][\w-]*/(?!\.\.?\Z)[\w.-]+?)(?:\.git)?/?", re.ASCII)
_GITHUB = (("github", "GH_TOKEN"),)

_GITHUB_READ = Addition(
    [
        """\
# Clone and fetch. For a private repository, add: credential: {secret: github, basic: x-access-token}
- id: github-read-git/$repo
  host: github.com
  purpose: clone $repo
  git: {repos: ["$repo"]}
""",
        """\
- id: github-read-api/$repo
  host: api.github.com
  purpose: read the issues, pull requests and files of $repo
  requests: ["GET /repos/$repo", "GET /repos/$repo/**"]
""",
    ],
    [
        '{allow: github.com, operation: "fetch:$repo"}',
        '{deny: "https://github.com/$repo.git", operation: "push:refs/heads/main"}',
        '{allow: "https://api.github.com/repos/$repo/issues"}',
        '{deny: "https://api.github.com/repos/$repo/issues", method: POST}',
    ],
)
_GITHUB_PR = Addition(
    [
        """\
# Clone, and push to branches below agent/. No other branch or tag can be changed, and none deleted.
- id: github-pr-git/$repo
  host: github.com
  purpose: push the agent's branches of $repo
  git: {repos: ["$repo"], push: ["refs/heads/agent/**"]}
  credential: {secret: github, basic: x-access-token}
  scan: secrets
""",
        """\
# REST can merge and move branches too, so the only write that is allowed is to open a pull request.
- id: github-pr-api/$repo
  host: api.github.com
  purpose: read $repo and open pull requests in it
  requests: ["GET /repos/$repo", "GET /repos/$repo/**", "POST /repos/$repo/pulls"]
  credential: {secret: github, placeholder: GH_TOKEN, keep: [key]}  # `key` names a cache of GitHub Actions.
  scan: secrets
""",
        """\
# `gh` speaks GraphQL, which names a repository by an opaque id. So give the token access to no other repository.
- id: github-pr-graphql
  host: api.github.com
  purpose: gh pr create
  graphql: {query: ["*"], mutation: [createPullRequest]}
  credential: {secret: github, placeholder: GH_TOKEN}
  scan: secrets
""",
    ],
    [
        '{allow: "https://github.com/$repo.git", operation: "push:refs/heads/agent/fix"}',
        '{deny: "https://github.com/$repo.git", operation: "push:refs/heads/main"}',
        '{allow: "https://api.github.com/repos/$repo/pulls", method: POST}',
        '{deny: "https://api.github.com/repos/$repo/pulls/1/merge", method: PUT}',
        '{deny: "https://api.github.com/repos/$repo/git/refs/heads/main", method: PATCH}',
        '{deny: "https://api.github.com/repos/$repo/contents/README.md", method: PUT}',
        '{allow: api.github.com, operation: "mutation:createPullRequest"}',
        '{deny: api.github.com, operation: "mutation:mergePullRequest"}',
        '{deny: api.github.com, operation: "mutation:createCommitOnBranch"}',
        '{deny: api.github.com, operation: "mutation:updateRef"}',
    ],
    _GITHUB,
)


def _model_preset(api: str, header: str, route: str, hosted_tool: str) -> Addition:
    host, variable = f"api.{api}.com", f"{api.upper()}_API_KEY"
    rule = f"""\
# Inference alone: no files, batches or hosted tools, and no URL that the agent may not reach itself.
# List fewer `models` if you like, and add a budget with: limits: {{tokens: 2000000/day}}
- id: {api}
  host: {host}
  purpose: model provider
  model: {{api: {api}, models: ["*"], hosted_tools: []}}
  credential: {{secret: {api}, header: {header}, placeholder: {variable}}}
  scan: secrets
"""
    tests = [
        f'{{deny: "https://{host}/v1/files", method: POST}}',
        f'{{deny: {host}, operation: "hosted_tool:{hosted_tool}"}}',
        f'{{allow: "https://{host}/v1/{route}", method: POST}}',
    ]
    return Addition([rule], tests, ((api, variable),))


PRESETS = {
    "github-read": _GITHUB_READ,
    "github-pr": _GITHUB_PR,
    "openai": _model_preset("openai", "Authorization", "responses", "web_search"),
    "anthropic": _model_preset("anthropic", "X-Api-Key", "messages", "web_fetch"),
}


def preset(name: str, argument: str | None) -> Addition:
    if (template := PRESETS.get(name.lower())) is None:
        raise SetupError(f"There is no preset {name!r}. The presets are {', '.join(PRESETS)}.")
    if "$repo" not in template.rules[0]:
        if argument:
            raise SetupError(f"The preset {name} takes no argument. Remove {argument!r}.")
        return template
    if not (match := _REPOSITORY.fullmatch(argument or "")):
        raise SetupError(f"The preset {name} needs one repository, as in `--preset {name} acme/app`.")
    rules, tests = ([Template(text).substitute(repo=match[1]) for text in texts] for texts in template[:2])
    return Addition(rules, tests, template.secrets)


def one_host(host: str, purpose: str) -> Addition:
    return Addition([f"- host: {json.dumps(host)}\n  purpose: {json.dumps(purpose, ensure_ascii=False)}\n"], [])
