"""Hosts through which a sandbox can reach someone other than their owner. The lists are a start, not a catalogue."""

import re
from collections.abc import Iterator
from enum import StrEnum, auto
from functools import cache
from pathlib import Path

import publicsuffixlist

from egressgate.proxy.policy.destination import Malformed, parse_host
from egressgate.proxy.policy.patterns import NamePattern, Pattern, covers, overlap, parse_pattern


class Risk(StrEnum):
    SHARED_STORAGE = auto()
    PASTE_SITE = auto()
    TUNNEL_SERVICE = auto()
    DNS_OVER_HTTPS = auto()


WHY = {
    Risk.SHARED_STORAGE: "is shared storage, where a sandbox can upload to anyone's account",
    Risk.PASTE_SITE: "takes pastes, files or webhooks from anyone, for anyone to read",
    Risk.TUNNEL_SERVICE: "is a tunnel service, which leads to anyone's machine",
    Risk.DNS_OVER_HTTPS: "is a public resolver, which carries a query's data to anyone's name server",
}
_HOSTS = {
    Risk.SHARED_STORAGE: """
        s3.amazonaws.com storage.googleapis.com storage.cloud.google.com firebasestorage.googleapis.com
        www.googleapis.com drive.google.com docs.google.com content.dropboxapi.com upload.box.com .mega.nz
        s3.wasabisys.com api.backblazeb2.com
    """,
    Risk.PASTE_SITE: """
        .pastebin.com .paste.ee .dpaste.com .dpaste.org .hastebin.com .rentry.co .termbin.com .0x0.st .transfer.sh
        .file.io .gofile.io .catbox.moe gist.github.com .webhook.site .requestbin.net .pipedream.net .ntfy.sh
        hooks.slack.com api.telegram.org discord.com .oastify.com .interact.sh
    """,
    Risk.TUNNEL_SERVICE: """
        .ngrok.io .ngrok.app .ngrok.dev .ngrok-free.app .ngrok-free.dev .ngrok-agent.com .trycloudflare.com
        .argotunnel.com .loca.lt .localtunnel.me .serveo.net .localhost.run .lhr.life .pinggy.io .pinggy.link
        .devtunnels.ms .bore.pub .nip.io .sslip.io
    """,
    Risk.DNS_OVER_HTTPS: """
        dns.google dns.google.com .cloudflare-dns.com one.one.one.one .quad9.net doh.opendns.com dns.nextdns.io
        dns.adguard-dns.com doh.cleanbrowsing.org dns.mullvad.net 1.1.1.1 1.0.0.1 8.8.8.8 8.8.4.4 9.9.9.9
        2606:4700:4700::1111 2001:4860:4860::8888
    """,
}
_REGIONAL_STORAGE = re.compile(r"s3[.-](dualstack\.)?[a-z0-9-]+\.amazonaws\.com|[a-z]{3}[0-9]\.digitaloceanspaces\.com")
# Each customer gets a name below these, and the Public Suffix List may not say so.
_RENTED = ("blob.core.windows.net", "r2.cloudflarestorage.com", "storage.googleapis.com", "backblazeb2.com")


def risks_of(pattern: Pattern) -> Iterator[tuple[Risk, Pattern]]:
    """Each listed host that the pattern reaches, as far as it reaches it."""
    if isinstance(pattern, NamePattern) and pattern.itself and _REGIONAL_STORAGE.fullmatch(pattern.name):
        yield Risk.SHARED_STORAGE, NamePattern(pattern.name, itself=True, below=False)
    for risk, listed in _listed().get(_family(pattern), ()):
        if overlap(pattern, listed):
            yield risk, pattern if covers(listed, pattern) else listed


def rented_below(name: str) -> str | None:
    """A domain at or below this name, under which anyone can get a name of their own."""
    return name if _suffix_list().is_public(f"any.{name}") else _rented_domains().get(name)


def owner_of(name: str) -> str:
    """The domain that someone registered."""
    return str(_suffix_list().privatesuffix(name) or name)


def _family(pattern: Pattern) -> str:
    return ".".join(pattern.name.split(".")[-2:]) if isinstance(pattern, NamePattern) else ""


@cache
def _listed() -> dict[str, list[tuple[Risk, Pattern]]]:
    families: dict[str, list[tuple[Risk, Pattern]]] = {}
    for risk, hosts in _HOSTS.items():
        for pattern in map(parse_pattern, hosts.split()):
            families.setdefault(_family(pattern), []).append((risk, pattern))
    return families


@cache
def _suffix_list() -> publicsuffixlist.PublicSuffixList:
    return publicsuffixlist.PublicSuffixList()


@cache
def _rented_domains() -> dict[str, str]:
    """For each suffix and each domain above one, the shortest such suffix."""
    lines = Path(publicsuffixlist.PSLFILE).read_text("utf-8").splitlines()
    found: dict[str, str] = {}
    for entry in sorted([*_RENTED, *(line for line in lines if line and line[0] not in "/!")], key=len):
        try:
            name = suffix = str(parse_host(entry.removeprefix("*.")))
        except Malformed:
            continue
        while name:
            found.setdefault(name, suffix)
            name = name.partition(".")[2]
    return found
