"""What content rules cost.

Each request goes to a rule that reads it and to one that only inspects it. Squid, which can only inspect it, takes it
too, and so does the baseline's rule that reads it.
"""

import json
import os
import statistics
import sysconfig
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from bench.fairness import POSTING_RULE, check_same_work
from bench.loads import Loads, Post, take_turns
from bench.network import INSPECTED_HOST, INSPECTED_PORT, STREAMING_HOST
from bench.proxies import BASELINE, OURS, SQUID, Contender, Running
from bench.results import median_ratio, row

_INSPECTED = "inspected"
_SERIAL = "############"
"""The generator puts a new number here for each request."""
_RULES = {
    "plain": 'requests: ["POST /**"]',
    "git": 'git: {repos: [acme/app, acme/docs], push: ["refs/heads/agent/**"]}',
    "graphql": 'graphql: {query: ["*"], mutation: [createPullRequest]}',
    "mcp": 'mcp: {tools: ["read_*", search], ask: [deploy]}',
    "model": 'model: {api: anthropic, models: ["small-*"]}',
    "budget": 'model: {api: anthropic, models: ["small-*"]}, limits: {tokens: 100000000000/day}',
    "scan": "scan: secrets",
    "all": 'model: {api: anthropic, models: ["small-*"]}, limits: {tokens: 100000000000/day}, scan: secrets',
}
_SIGNING = 'requests: ["POST /**"], credential: {secret: aws, sigv4: {services: [s3]}}'
_SIGNED = (
    "AWS4-HMAC-SHA256 Credential=placeholder/20260101/eu-west-1/s3/aws4_request, "
    f"SignedHeaders=content-type;host;x-amz-content-sha256;x-amz-date, Signature={'0' * 64}\r\n"
    "X-Amz-Date: 20260101T000000Z\r\nX-Amz-Content-SHA256: UNSIGNED-PAYLOAD"
)
_QUERY = """query PullRequestForBranch($owner: String!, $repo: String!, $headRefName: String!) {
  repository(owner: $owner, name: $repo) {
    pullRequests(headRefName: $headRefName, first: 30, orderBy: {field: CREATED_AT, direction: DESC}) {
      nodes { number url state baseRefName headRefName isCrossRepository headRepositoryOwner { id login } }
    }
    defaultBranchRef { name }
  }
}"""


class Case(NamedTuple):
    title: str
    rule: str
    path: str
    body: bytes
    content_type: str = "application/json"
    clients: int = 16
    target: float | None = 0.5
    """The multiple of our own rate with plain inspection that the rule must reach."""
    squid_target: float | None = None
    """The multiple of Squid's."""
    login: str = "Bearer placeholder"


def measure(
    contenders: list[Contender], loads: Loads, folder: Path, rounds: int, seconds: float
) -> tuple[list[str], bool]:
    """Return a table, and whether every target is met."""
    common = f"port: {INSPECTED_PORT}, resolves_to: [127.0.0.1]"
    rules = {name: f"{keys}, credential: {{secret: api}}" for name, keys in _RULES.items()} | {"signed": _SIGNING}
    policy = "egress:\n  allow:\n" + "".join(
        f"    - {{host: {name}.{INSPECTED_HOST}, {common}, {keys}}}\n" for name, keys in rules.items()
    )
    headings = ["Inspected", "Squid", "With the rule", "Against inspected", "Against Squid"]
    if any(each.name == BASELINE for each in contenders):
        headings += ["Baseline", "Against baseline"]
    lines, met = [row("Request", *headings), "|---|" + "--:|" * len(headings)], True
    with ExitStack() as stack:
        proxies = [stack.enter_context(replace(each, policy=policy).running(folder)) for each in contenders]
        check_same_work(proxies, folder, [POSTING_RULE])
        for case in _cases():
            rates = _rates(case, proxies, loads, folder, rounds, seconds)
            cells = [_figure(case, statistics.median(rates[name])) for name in (_INSPECTED, SQUID, OURS)]
            for name, target in ((_INSPECTED, case.target), (SQUID, case.squid_target)):
                ratio = median_ratio(rates[OURS], rates[name])
                is_met = ratio >= (target or 0)
                met &= is_met
                floor = f" (at least {target}{', **missed**' * (not is_met)})" if target else ""
                cells.append(f"{ratio:.2f}{floor}")
            if BASELINE in rates:
                gain = median_ratio(rates[OURS], rates[BASELINE])
                cells += [_figure(case, statistics.median(rates[BASELINE])), f"{gain:.2f}"]
            lines.append(row(case.title, *cells))
    return lines, met


def streamed_request(folder: Path) -> Post:
    """Return a small request for an answer that is streamed."""
    body = folder / "posted"
    body.write_bytes(_json(**json.loads(_conversation("Some source code.", 1, 500)), stream=True))
    return Post(STREAMING_HOST, "/v1/messages?beta=true", "application/json", body)


def _rates(
    case: Case, proxies: list[Running], loads: Loads, folder: Path, rounds: int, seconds: float
) -> dict[str, list[float]]:
    body = folder / "posted"
    body.write_bytes(case.body)
    ways = {}
    for name, proxy in ((_INSPECTED, proxies[0]), *((proxy.name, proxy) for proxy in proxies)):
        rule = "plain" if name in (_INSPECTED, SQUID) else case.rule
        post = Post(f"{rule}.{INSPECTED_HOST}", case.path, case.content_type, body, case.login)
        ways[name] = partial(loads.measure, "posts", case.clients, proxy, post=post)
    samples = take_turns(case.title, ways, rounds, seconds)
    return {name: [sample.rate for sample in each] for name, each in samples.items()}


def _figure(case: Case, rate: float) -> str:
    if case.clients == 1:
        return f"{1000 / rate:.1f} ms"
    return f"{rate * len(case.body) / 2**20:,.0f} MiB/s" if len(case.body) > 2**20 else f"{rate:,.0f} a second"


def _cases() -> Iterator[Case]:
    source = b"".join(path.read_bytes() for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")))
    text = source.decode(errors="replace")
    command = (
        f"{'0' * 40} {'1' * 40} refs/heads/agent/fix-{_SERIAL}\0 report-status side-band-64k agent=git/2.47".encode()
    )
    push = b"%04x%s0000PACK%s" % (len(command) + 4, command, os.urandom(700))
    yield Case("A push", "git", "/acme/app.git/git-receive-pack", push, "application/x-git-receive-pack-request")
    variables = {"owner": "acme", "repo": "app", "headRefName": f"agent/fix-{_SERIAL}"}
    yield Case("A GraphQL query", "graphql", "/graphql", _json(query=_QUERY, variables=variables))
    call = {"name": "read_file", "arguments": {"path": f"src/{_SERIAL}.py"}, "_meta": {"progressToken": 1}}
    yield Case("An MCP tool call", "mcp", "/mcp", _json(jsonrpc="2.0", id=1, method="tools/call", params=call))
    small, large = _conversation(text, 1, 500), _conversation(text, 100, 9500)
    yield Case("A model request of 1 KB", "model", "/v1/messages", small)
    yield Case("The same, with a budget", "budget", "/v1/messages", small)
    yield Case("The same, scanned and not read", "scan", "/v1/messages", small)
    yield Case("An upload of 1 KB to S3, signed again", "signed", "/data/results/run-1.json", small, login=_SIGNED)
    for title, rule in (("A model request of 1 MB", "model"), ("The same, with a budget and a scan", "all")):
        yield Case(title, rule, "/v1/messages", large, clients=1, target=None)
    for title, data in (("source code", source * (2**24 // len(source))), ("compressed data", os.urandom(2**24))):
        yield Case(f"A scanned upload of {title}", "scan", "/upload", data, "application/octet-stream", clients=4)


def _conversation(text: str, turns: int, size: int) -> bytes:
    """Return a coding agent's request, in which each turn has read some source code."""
    messages: list[object] = [{"role": "user", "content": f"Fix ticket {_SERIAL}."}]
    for turn in range(turns):
        use = {"type": "tool_use", "id": f"t{turn}", "name": "read", "input": {"path": f"src/{turn}.py"}}
        result = {"type": "tool_result", "tool_use_id": f"t{turn}", "content": text[turn * size : (turn + 1) * size]}
        messages += [{"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]
    schema = {"type": "object", "properties": {"path": {"type": "string"}}}
    tools = [{"name": "read", "description": "Read a file.", "input_schema": schema}]
    return _json(model="small-1", max_tokens=4096, tools=tools, messages=messages)


def _json(**fields: object) -> bytes:
    return json.dumps(fields).encode()
