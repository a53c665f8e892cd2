"""Registries' indexes: reading one into dates, and giving it again without the releases that a rule refuses.

A page is read once, in the form that has the dates. It can then be given to any number of clients, each in the form
that it asked for. Nothing here does I/O, and long work lets other threads run.
"""

import codecs

from egressgate.proxy.content.errors import Unreadable
from egressgate.proxy.content.packages.index import CargoIndex, GoLatest, GoList, IndexPage
from egressgate.proxy.content.packages.npm import NpmDocument
from egressgate.proxy.content.packages.pypi import SIMPLE_HTML, SIMPLE_JSON, HtmlPage, JsonPage, ProjectJson
from egressgate.proxy.policy.ecosystems import Ecosystem
from egressgate.proxy.policy.package_routes import JSON_API, PackageRoute, registry_of
from egressgate.proxy.policy.packages import PackagesRule


def index_request(rule: PackagesRule, route: PackageRoute) -> tuple[str, str]:
    """Return the target and the Accept header that get a route's page with its dates, from the index's host."""
    assert route.page
    if rule.ecosystem is Ecosystem.NPM or route.part == JSON_API:
        return route.page, "application/json"
    if rule.ecosystem is Ecosystem.PYPI:
        return route.page, f"{SIMPLE_JSON}, {SIMPLE_HTML}; q=0.1, text/html; q=0.01"
    return route.page, "*/*"


def read_index(rule: PackagesRule, route: PackageRoute, content_type: str, body: bytes) -> IndexPage:
    """Read the page of a route, or raise `Unreadable`."""
    media_type = content_type.partition(";")[0].strip().lower()
    reader = _reader_of(rule.ecosystem, route, media_type)
    return reader(registry_of(rule.ecosystem, rule.index), route, media_type, body.removeprefix(codecs.BOM_UTF8))


def _reader_of(ecosystem: Ecosystem, route: PackageRoute, media_type: str) -> type[IndexPage]:
    match ecosystem:
        case Ecosystem.NPM:
            return NpmDocument
        case Ecosystem.CARGO:
            return CargoIndex
        case Ecosystem.GO:
            return GoLatest if route.part == JSON_API else GoList
        case _ if route.part == JSON_API:
            return ProjectJson
        case _ if media_type.endswith("json"):
            return JsonPage
        case _ if media_type.endswith("html"):
            return HtmlPage
    raise Unreadable("it is neither JSON nor HTML")
