"""Making git in a sandbox use HTTPS for the SSH remotes of each host that has a `git` rule.

Only then can the rule read a push and add the credential. No file of the repository's changes. The rewrites are in
git's system-wide settings, so they leave GIT_CONFIG_COUNT to the user, and outlast programs that clear such variables.
"""

import glob
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from egressgate.netpolicy.clients.kit import Kit
from egressgate.netpolicy.sandbox.workspace.git_folder import config_text
from egressgate.netpolicy.sandbox.workspace.mounts import SharedFolder
from egressgate.netpolicy.sandbox.workspace.tree import Tree

_SETTING = re.compile(r"^[ \t]*(host|hostname|match|include)[ \t=]+([^#\n]*)", re.IGNORECASE | re.MULTILINE)
_ALIAS = re.compile(r"[\w.-]+")
_MAX_DEPTH = 3
_REMOTE = re.compile(
    r"url[ \t]*=[ \t]*\"?(?P<start>(?P<scheme>(git\+)?ssh://)?([\w.+-]+@)?(?P<host>[\w.-]+)(?(scheme)(:\d+)?/|:))",
    re.IGNORECASE,
)
_USUAL_STARTS = ("git@{}:", "git@{}:/", "{}:", "ssh://git@{}/", "ssh://git@{}:22/", "ssh://{}/", "git+ssh://git@{}/")


def with_https_remotes(kit: Kit, folders: Sequence[SharedFolder], variables: Mapping[str, str]) -> Kit:
    """Return the kit with git's settings, which include those that the sandbox's other `variables` name."""
    if not (hosts := kit.needs.git_hosts):
        return kit
    urls = {host: f"https://{host}{'' if port == 443 else f':{port}'}/" for host, port in hosts.items()}
    urls = {alias: urls[host] for alias, host in _aliases().items() if host in urls} | urls
    starts = {start.format(name): url for name, url in urls.items() for start in _USUAL_STARTS}
    for remote in _remotes(folders):  # These may have another user or port.
        if url := urls.get(remote["host"]) or urls.get(remote["host"].lower()):
            starts[remote["start"]] = url
    beneath = variables.get("GIT_CONFIG_SYSTEM", "/etc/gitconfig")
    rewrites = [(f"url.{url}.insteadOf", start) for start, url in starts.items()]
    return replace(kit, git_config=config_text([("include.path", beneath), *rewrites]))


def _remotes(folders: Sequence[SharedFolder]) -> Iterator[re.Match[str]]:
    for share in folders:
        with Tree(share.folder) as tree:
            for path in (".git/config", ".gitmodules"):
                yield from _REMOTE.finditer(os.fsdecode(tree.read(path)))


def _aliases() -> dict[str, str]:
    """Map each plain name in the user's SSH settings to its host. `ssh -G` would run their `Match exec` commands."""
    aliases: dict[str, str] = {}
    names: list[str] = []
    for keyword, words in _ssh_settings("config"):
        if keyword == "hostname":
            aliases = dict.fromkeys(names, words[0].lower()) | aliases  # The first value counts.
        else:
            names = list(filter(_ALIAS.fullmatch, words)) if keyword == "host" else []
    return aliases


def _ssh_settings(pattern: str, depth: int = 0) -> Iterator[tuple[str, list[str]]]:
    files = os.path.join(glob.escape(os.path.expanduser("~/.ssh")), os.path.expanduser(pattern))  # noqa: PTH111, PTH118
    for file in sorted(glob.glob(files)):  # noqa: PTH207 - The pattern may be absolute.
        text = ""
        with suppress(OSError):
            text = Path(file).read_text("utf-8-sig", "replace")
        for keyword, value in _SETTING.findall(text):
            words = value.replace('"', " ").split()
            if keyword.lower() == "include":
                for included in words if depth < _MAX_DEPTH else ():
                    yield from _ssh_settings(included, depth + 1)
            elif words:
                yield keyword.lower(), words
