"""Looking at an index, to learn what a rule for it needs: the hosts of its files, its addresses, and if it has dates.

Only the index's own host is ever asked, with no login, and no redirect is followed. Of an answer, nothing is kept but
host names, which the user is shown, and whether it had dates.
"""

import asyncio
import os
import re
import ssl
import urllib.request
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from html import unescape
from pathlib import Path
from urllib.parse import quote, urldefrag, urljoin

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from egressgate.indexes.clients import ConfiguredIndex, parse_index
from egressgate.proxy.common.errors import SetupError
from egressgate.proxy.common.units import format_size
from egressgate.proxy.net.client import CallFailed, HttpClient, HttpRoute, NoConnection, TlsFailed
from egressgate.proxy.net.resolver import HostsFile, ResolveError, Resolver
from egressgate.proxy.policy.addresses import AddressKind, classify, well_known_addresses, within
from egressgate.proxy.policy.destination import Address, Destination, Host, Url, parse_url
from egressgate.proxy.policy.ecosystems import Ecosystem
from egressgate.proxy.server.outbound import outbound_of
from egressgate.proxy.server.settings import Settings, variable
from egressgate.review.presets.packages import IndexSurvey

MAX_ANSWER = 2**23
_TIMEOUT, _CONNECT_TIMEOUT = 20, 5
_MOST_FILE_HOSTS = 4
_MOST_ADDRESSES = 8
_NETWORK_SETTINGS = (
    "upstream",
    "upstream_ca",
    "upstream_except",
    "origin_ca",
    "resolver",
    "hosts_file",
    "fake_ip_range",
)
_CA_VARIABLES = ("REQUESTS_CA_BUNDLE", "PIP_CERT", "NODE_EXTRA_CA_CERTS", "NPM_CONFIG_CAFILE", "CARGO_HTTP_CAINFO")
_PYPI_FORMS = "application/vnd.pypi.simple.v1+json, text/html;q=0.1"
_LINK = re.compile(rb"""\bhref=["']([^"']{1,2000})""", re.IGNORECASE)


class _NeedsLogin(Exception):
    pass


class _Sample(Struct, frozen=True):
    """What one package's page shows."""

    files: Sequence[str] = ()
    has_dates: bool | None = None


def survey(ecosystem: Ecosystem, index: ConfiguredIndex, checksum_database: Sequence[str] = ()) -> IndexSurvey:
    """Raise `SetupError` if the index cannot be reached, or if it names a host that no rule should be given unasked."""
    site, sample, needs_login = _Site(index), _Sample(), False
    places = [parse_url(site.url_of(""))]
    try:
        if ecosystem is Ecosystem.GO:
            places += _go_checksums(site, checksum_database)
        else:
            sample = _sample_of(site, ecosystem)
            places += _places_of(site, sample.files)
    except _NeedsLogin:
        needs_login = True
    hosts = dict.fromkeys(place.destination for place in places)
    if len(hosts) > 1 + _MOST_FILE_HOSTS:
        raise SetupError(f"{index.url} keeps one package on over {_MOST_FILE_HOSTS} hosts. Write its rule by hand.")
    private = {host: site.private_addresses(host.host) for host in hosts}
    for host, addresses in private.items():
        if addresses and not private[index.destination]:
            raise SetupError(
                f"{index.url} is public, but keeps its files on {host}, which is not. "
                "If you trust that, write the rule by hand, with `resolves_to`."
            )
    names = [host for host in hosts if isinstance(host.host, str)]
    return IndexSurvey(
        url=index.url,
        places=places,
        addresses=list(dict.fromkeys(str(address) for host in names for address in private[host])),
        has_dates=sample.has_dates,
        has_files=bool(sample.files) or (ecosystem is Ecosystem.GO and not needs_login),
        needs_login=needs_login,
        uses_shells_proxy=site.uses_shells_proxy,
    )


def _sample_of(site: "_Site", ecosystem: Ecosystem) -> _Sample:
    try:
        return _SAMPLERS[ecosystem](site)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise SetupError(
            f"{site.index.url} does not answer as an index of {ecosystem} does. Give the right URL with --index."
        ) from None


def _pypi_sample(site: "_Site") -> _Sample:
    """Read pip's page. An index of only private packages lacks that, but lists those that it has."""
    page = site.get(path := "pip/", _PYPI_FORMS)
    if page is None and (listing := site.get("", _PYPI_FORMS)):
        if _is_json(listing):
            names = [each["name"] for each in msgspec.json.decode(listing)["projects"]]
        else:
            names = [link.rstrip("/").rpartition("/")[2] for link in _links(listing)]
        if names:
            page = site.get(path := f"{quote(re.sub(r'[-_.]+', '-', names[0]).lower(), safe='')}/", _PYPI_FORMS)
    if page is None:
        return _Sample()
    files = msgspec.json.decode(page)["files"] if _is_json(page) else [{"url": link} for link in _links(page)]
    has_dates = any(file.get("upload-time") for file in files) if files else None
    return _Sample([urljoin(site.url_of(path), file["url"]) for file in files], has_dates)


def _npm_sample(site: "_Site") -> _Sample:
    if (page := site.get("ms")) is None:  # It is small, and nearly every project needs it, so every mirror has it.
        return _Sample()
    document = msgspec.json.decode(page)
    versions = document["versions"]
    has_dates = any(version in (document.get("time") or ()) for version in versions) if versions else None
    return _Sample([manifest["dist"]["tarball"] for manifest in versions.values()], has_dates)


def _cargo_sample(site: "_Site") -> _Sample:
    settings = msgspec.json.decode(site.get("config.json") or b"")
    if settings.get("auth-required"):
        raise _NeedsLogin
    entries = [msgspec.json.decode(line) for line in (site.get("it/oa/itoa") or b"").splitlines() if line.strip()]
    template = settings["dl"] if "{" in settings["dl"] else settings["dl"].rstrip("/") + "/{crate}/{version}/download"
    values = {"crate": "itoa", "prefix": "it/oa", "lowerprefix": "it/oa"}
    values |= {"version": entries[-1]["vers"], "sha256-checksum": entries[-1]["cksum"]} if entries else {}
    file = re.sub(r"\{([\w-]+)\}", lambda marker: values.get(marker[1], "0"), template)
    return _Sample([file], any(entry.get("pubtime") for entry in entries) if entries else None)


_SAMPLERS: dict[Ecosystem, Callable[["_Site"], _Sample]] = {
    Ecosystem.PYPI: _pypi_sample,
    Ecosystem.NPM: _npm_sample,
    Ecosystem.CARGO: _cargo_sample,
}


def _go_checksums(site: "_Site", database: Sequence[str]) -> list[Url]:
    """Return where Go will ask for checksums, unless that is off or the index passes such questions on."""
    name = database[0].partition("+")[0] if database else "off"
    is_passed_on = site.get(f"sumdb/{quote(name)}/supported") is not None
    if name == "off" or (is_passed_on and not database[1:]):
        return []
    try:
        return [parse_url(parse_index(database[1] if database[1:] else f"https://{name}").url + "/latest")]
    except ValueError as error:
        raise SetupError(f"Go's GOSUMDB cannot have a rule, because {error}.") from None


def _places_of(site: "_Site", files: Sequence[str]) -> list[Url]:
    """Return one file's URL for each host that has files. A mirror may name itself, and then redirect to a store."""
    try:
        urls = [urldefrag(file).url for file in files]
        places = {(url := parse_url(each)).destination: url for each in urls}
        own = places.get(site.index.destination)
        if own and own.scheme == site.scheme and (target := site.redirect_of(own.path)):
            places.setdefault((url := parse_url(target)).destination, url)
    except (ValueError, TypeError, AttributeError):
        raise SetupError(f"{site.index.url} names a file whose URL has no plain host.") from None
    return list(places.values())


def _is_json(page: bytes) -> bool:
    return page.lstrip().startswith(b"{")


def _links(page: bytes) -> list[str]:
    return [unescape(link.decode()) for link in _LINK.findall(page)]


class _Site:
    """The index's host, reached as the proxy would reach it, or else as the user's own programs do."""

    def __init__(self, index: ConfiguredIndex) -> None:
        self.index, self.scheme = index, parse_url(index.url).scheme
        given = {name: os.environ.get(variable(name)) for name in _NETWORK_SETTINGS}
        shells_proxy = None if given["upstream"] else _shells_proxy(self.scheme, index.destination)
        self.uses_shells_proxy = bool(shells_proxy)
        try:
            self._settings = Settings.read(given | ({"upstream": shells_proxy} if shells_proxy else {}))
        except SetupError as error:
            raise SetupError(f"{error} It is from {self.scheme.upper()}_PROXY." if shells_proxy else error) from None
        self._outbound = outbound_of(self._settings)
        self._outbound.root_files += _users_roots()
        self._addresses = self._resolve(index.destination.host)

    def url_of(self, path: str) -> str:
        return f"{self.index.url.rstrip('/')}/{path}"

    def get(self, path: str, accept: str = "application/json, */*;q=0.1") -> bytes | None:
        """Return a document below the index, or None if there is no such one."""
        url = self.url_of(path)
        status, location, body = self._request("GET", parse_url(url).path, accept)
        if status in (401, 403):
            raise _NeedsLogin
        if status in (200, 404, 410):
            return body if status == 200 else None
        where = ""
        with suppress(ValueError):
            where = f", and leads to {parse_url(urljoin(url, location)).destination}" if location else ""
        raise SetupError(f"{url} answered {status}{where}. If the index is elsewhere, give that with --index.")

    def redirect_of(self, path: str) -> str | None:
        _, location, _ = self._request("HEAD", path, "*/*")
        return location and urljoin(self.index.url, location)

    def private_addresses(self, host: Host) -> list[Address]:
        addresses = self._addresses if host == self.index.destination.host else self._resolve(host)
        private = (each for each in addresses if classify(each) is AddressKind.PRIVATE)
        return [each for each in private if not within(each, self._settings.fake_ip_range)]

    def _resolve(self, host: Host) -> Sequence[Address]:
        async def look_up(name: str) -> tuple[Address, ...]:
            settings = self._settings
            resolver = Resolver(settings.resolver, HostsFile(settings.hosts_file), settings.dns_timeout)
            try:
                return await resolver.resolve(name)
            except ResolveError:
                return ()  # Behind a corporate proxy, no outside name may resolve.
            finally:
                await resolver.close()

        addresses = (well_known_addresses(host) or asyncio.run(look_up(host))) if isinstance(host, str) else (host,)
        if any(classify(each) not in (AddressKind.PUBLIC, AddressKind.PRIVATE) for each in addresses):
            raise SetupError(f"The index leads to {host}, which has an address that no rule can allow.")
        return addresses

    def _request(self, method: str, path: str, accept: str) -> tuple[int, str | None, bytes]:
        """Return the answer's status, its Location and its body."""
        where, why = self.index.destination, "its name does not resolve"
        route = self._outbound.route_to("/".join(self.index.url.split("/")[:3]) + path)
        headers = {"Accept": accept, "Accept-Encoding": "gzip"}
        with closing(self._client(replace(route, timeout=_TIMEOUT, connect_timeout=_CONNECT_TIMEOUT))) as client:
            # Only the checked addresses are dialled.
            for address in [None] if route.upstream else map(str, self._addresses[:_MOST_ADDRESSES]):
                try:
                    answer = client.request(method, None, headers, limit=MAX_ANSWER, address=address)
                except TlsFailed:
                    fix = f"Name its CA's file in {variable('origin_ca')}."
                    raise SetupError(f"The certificate of {where} is not trusted. {fix}") from None
                except NoConnection:
                    why = "it takes no connection"
                except CallFailed as failure:
                    why = "your own proxy did not connect to it" if route.upstream else f"it {failure}"
                    break
                else:
                    if not answer.is_whole:
                        limit = format_size(MAX_ANSWER)
                        raise SetupError(f"{where} gave an answer of over {limit}, or broke it off. Check the URL.")
                    return answer.status, answer.headers.get("Location"), answer.body
        raise SetupError(f"The index at {where} cannot be reached: {why}. Nothing is changed.")

    def _client(self, route: HttpRoute) -> HttpClient:
        try:
            return HttpClient(route)
        except OSError:
            files = ", ".join(route.roots[1:])
            raise SetupError(f"One of these files is missing, or has no certificate in PEM form: {files}.") from None


def _shells_proxy(scheme: str, destination: Destination) -> str | None:
    url = urllib.request.getproxies().get(scheme)
    if not url or urllib.request.proxy_bypass(str(destination)):
        return None
    return url if "://" in url else f"http://{url}"


def _users_roots() -> list[Path]:
    """Return the system's CAs, or those of SSL_CERT_FILE, and those that package managers' variables name."""
    files = (ssl.get_default_verify_paths().cafile, *map(os.environ.get, _CA_VARIABLES))
    return [Path(file) for file in files if file and os.path.isfile(file)]  # noqa: PTH113 - Path's own may raise.
