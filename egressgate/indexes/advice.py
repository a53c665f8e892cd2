"""Recognising a package index among a run's refusals, so that the advice is a `packages` rule and not the whole host.

Asking a client takes most of a second. So only those are asked that the project's files or the command point to.
"""

import os
import re
import shlex
import time
import tomllib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from egressgate.indexes.clients import LOCK_FILES, ClientAnswer, Clients, ConfiguredIndex, parse_index
from egressgate.netpolicy.sandbox.handle import SandboxInfo
from egressgate.netpolicy.sandbox.refusals import Refusal
from egressgate.netpolicy.sandbox.workspace.tree import Tree
from egressgate.proxy.common.errors import EgressError
from egressgate.proxy.policy.destination import join_authority, parse_url
from egressgate.proxy.policy.ecosystems import Ecosystem
from egressgate.proxy.server.settings import Settings
from egressgate.review.presets.packages import rule_for_index

_SIGNS = {
    Ecosystem.PYPI: ("pyproject.toml", r"\b(?:pip[3x]?|uvx?|poetry)\b"),
    Ecosystem.NPM: ("package.json", r"\b(?:p?np[mx]|yarn)\b"),
    Ecosystem.CARGO: ("Cargo.toml", r"\bcargo\b"),
    Ecosystem.GO: ("go.mod", r"\bgo\b"),
}
"""Beside lock files, a project's manifest and the names of programs show that an ecosystem is in use."""
_MAX_LOCK_FILE = 2**24


def with_package_advice(refusals: list[Refusal], sandbox: SandboxInfo, command: Sequence[str]) -> list[Refusal]:
    """Return the refusals, with `allow --packages` as the command of each that was for an index or its files."""
    settings = Settings.read({"policy": sandbox.policy})
    folders = [settings.project, *map(Path, sandbox.writable)]
    advice: dict[str, tuple[Ecosystem, str | None]] = {}
    with suppress(EgressError):
        for ecosystem, own, usual in _answers(_in_use(folders, command), Clients(settings.project, sandbox.writable)):
            advice = dict(_advice(ecosystem, own, usual, settings, sandbox.agent, folders)) | advice
    return [_advised(each, advice) for each in refusals]


def _in_use(folders: Sequence[Path], command: Sequence[str]) -> Iterator[Ecosystem]:
    for ecosystem, (manifest, programs) in _SIGNS.items():
        files = (folder / name for folder in folders for name in (manifest, *LOCK_FILES[ecosystem]))
        if re.search(programs, " ".join(command)) or any(map(os.path.lexists, files)):
            yield ecosystem


def _answers(
    ecosystems: Iterator[Ecosystem], clients: Clients
) -> Iterator[tuple[Ecosystem, ClientAnswer, ClientAnswer]]:
    """Yield what each client uses for the user, and what it uses in a sandbox that has no rule."""
    with ThreadPoolExecutor() as pool:
        asked = {
            ecosystem: [pool.submit(clients.index, ecosystem, as_in_a_sandbox=each) for each in (False, True)]
            for ecosystem in ecosystems
        }
    for ecosystem, (own, usual) in asked.items():
        with suppress(EgressError):
            yield ecosystem, own.result(), usual.result()


def _advice(
    ecosystem: Ecosystem,
    own: ClientAnswer,
    usual: ClientAnswer,
    settings: Settings,
    agent: str,
    folders: Sequence[Path],
) -> Iterator[tuple[str, tuple[Ecosystem, str | None]]]:
    """Yield each destination that a rule would cover, with the values of --packages and --index. The last counts."""
    policy = settings.load_policy()
    indexes = (*own.others, usual.main, own.main)
    lacking = [each for each in indexes if not rule_for_index(ecosystem, each.url, policy, agent, time.time())]
    for index in lacking:
        flags = (ecosystem, None if index == own.main else index.url)
        yield from ((host, flags) for folder in folders for host in _locked_hosts(folder, index))
        # With a rule for the user's own index, a sandbox uses that in place of the client's usual one.
        yield str(index.destination), (ecosystem, None) if index == usual.main and own.main in lacking else flags


def _locked_hosts(folder: Path, index: ConfiguredIndex) -> Iterator[str]:
    """Yield the hosts on which uv's lock file has this index's files, since uv then never asks the index itself."""
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError), Tree(folder) as tree:
        for package in tomllib.loads(tree.read("uv.lock", _MAX_LOCK_FILE).decode("utf-8-sig"))["package"]:
            registry = package["source"].get("registry", "")
            if "://" in registry and parse_index(registry).url.rstrip("/") == index.url.rstrip("/"):
                files = package.get("wheels") or [package["sdist"]]
                yield str(parse_url(files[0]["url"]).destination)


def _advised(refusal: Refusal, advice: dict[str, tuple[Ecosystem, str | None]]) -> Refusal:
    found = advice.get(join_authority(refusal.host, refusal.port or 443))
    if not (found and refusal.lacked_only_a_rule):
        return refusal
    ecosystem, index = found
    flags = {"--packages": ecosystem, "--index": index, "--team": refusal.team}
    words = (word for flag, value in flags.items() if value for word in (flag, value))
    return replace(refusal, command=shlex.join(["egressgate", "allow", *words]), packages=ecosystem, index=index)
