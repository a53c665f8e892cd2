"""The hosts that a lock file downloads from. Nothing else of a URL is kept, since it may hold a password."""

import json
import tomllib
from collections import Counter
from collections.abc import Iterator
from urllib.parse import urlsplit

from egressgate.proxy.common.text import plural
from egressgate.proxy.policy.destination import join_authority
from egressgate.proxy.review.draft import Note
from egressgate.proxy.review.imports.settings import plain_json
from egressgate.proxy.review.imports.translate import ImportedEntry, ImportedRule

_PORTS = {"https": 443, "http": 80, "ssh": 22, "git": 9418}


def read_uv(text: str) -> Iterator[ImportedEntry]:
    return _hosts(_values(tomllib.loads(text), ("registry", "url", "git")))


def read_npm(text: str) -> Iterator[ImportedEntry]:
    return _hosts(_values(json.loads(plain_json(text)), ("resolved",)))


def _values(data: object, keys: tuple[str, ...]) -> Iterator[str]:
    for key, value in data.items() if isinstance(data, dict) else enumerate(data) if isinstance(data, list) else ():
        if key in keys and isinstance(value, str):
            yield value
        else:
            yield from _values(value, keys)


def _hosts(urls: Iterator[str]) -> Iterator[ImportedEntry]:
    places, unread = Counter[str](), 0
    for url in urls:
        if url.startswith("file:") or ":" not in url:
            continue
        try:
            parts = urlsplit(url)
            scheme = parts.scheme.removeprefix("git+")
            if not parts.hostname or scheme not in _PORTS:
                raise ValueError
            # npm writes git+ssh://git@host:owner/repo, where what follows the colon is no port.
            port = parts.netloc.rpartition(":")[2].isdecimal() and parts.port if scheme == "ssh" else parts.port
            places[join_authority(parts.hostname, port or _PORTS[scheme])] += 1
        except ValueError:
            unread += 1
    yield from (ImportedRule(place, plural(count, "URL")) for place, count in places.items())
    if unread:
        yield Note(plural(unread, "source"), "dropped: not an http, https, ssh or git URL with a plain host")
