"""Telling apart the requests that another site's page makes through the operator's browser.

Such a page never has the token. But by pointing its own name at this listener (DNS rebinding) it could read the open
routes, and /metrics names the rules in use. Programs may use any name, so only browsers are held to the listed ones.
"""

import re
from collections.abc import Collection

from starlette.datastructures import Headers

from egressgate.proxy.policy.destination import Host, Malformed, parse_host, split_authority

# Not "Mozilla", which PowerShell and many monitors also claim to be.
_ENGINE = re.compile(r"AppleWebKit/|Gecko/")


def is_browser(headers: Headers) -> bool:
    """A rebinding page's GET is same-origin and over plain HTTP, so it has neither Origin nor Sec-Fetch-Site."""
    return "Origin" in headers or "Sec-Fetch-Site" in headers or bool(_ENGINE.search(headers.get("User-Agent", "")))


def is_own_host(headers: Headers, listed: Collection[Host]) -> bool:
    """Whether the request came under a host that no stranger's DNS can lead here."""
    try:
        host = parse_host(split_authority(headers.get("Host", ""))[0])
    except Malformed:
        return False
    return not isinstance(host, str) or host == "localhost" or host in listed


def is_cross_site(headers: Headers) -> bool:
    """Another port of the same host is another site here: a sandbox's preview may well be served on one."""
    if site := headers.get("Sec-Fetch-Site"):
        return site not in ("same-origin", "none")
    origin = headers.get("Origin")
    return origin is not None and origin.partition("://")[2].lower() != headers.get("Host", "").lower()
