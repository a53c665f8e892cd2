"""Package registries' paths and indexes. A path has one reading, and a filtered index lists only what was kept."""

import json
import re
from urllib.parse import unquote

from egressgate.proxy.content.errors import Unreadable
from egressgate.proxy.content.packages import read_index
from egressgate.proxy.policy.destination import Destination
from egressgate.proxy.policy.ecosystems import Ecosystem, normalise, version_key
from egressgate.proxy.policy.package_routes import RouteKind, route_of
from egressgate.proxy.policy.packages import PackagesRule
from egressgate.proxy.policy.request_rules import HttpRequest
from tests.fuzz.target import taken, target

_INDEX, _FILES = Destination("index.example", 443), Destination("files.example", 443)
_RULES = {
    ecosystem: PackagesRule(ecosystem, "https://index.example/" + "simple/" * (ecosystem == "pypi"))
    for ecosystem in Ecosystem
}
_TIME = "2020-01-01T00:00:00Z"
_ACCEPTS = ("text/html", "application/vnd.pypi.simple.v1+json", "application/vnd.npm.install-v1+json")


@target(
    *("/simple/a/", "/pypi/a/1.0/json", "/a/1.0/a-1.0-py3-none-any.whl.metadata", "/x/a-b-1.0.tar.gz"),
    *("/@s%2fa/latest", "/x/@s/a/-/@s/a-1.0.0.tgz", "/-/package/a/dist-tags", "/3/a/abc", "/crates/a/1.0.0/download"),
    *("/a/a-1.0.0.crate", "/m.example/!a/@v/v1.0.0.zip", "/sumdb/s.example/lookup/m.example@v1.0.0"),
    words="%40 %2F %21 %2B %25 .. /-/ /@v/ @latest list .info .mod +incompatible .zip tile/8/0/001 -/npm/v1/keys",
)
def package_route(data):
    request, was_taken = HttpRequest("GET", data.decode("latin-1")), False
    for ecosystem, rule in _RULES.items():
        for destination in (_INDEX, _FILES):
            if route := route_of(rule, destination, request):
                was_taken = True
                assert len({"/".join(path) for path in request.readings().paths}) == 1
                assert route.name is None or route.name == normalise(ecosystem, route.name)
                assert route.version is None or version_key(ecosystem, route.version) is not None
                assert _letters(route.name or "") in _letters(unquote(request.target))
                if route.page:
                    page = route_of(rule, _INDEX, HttpRequest("GET", route.page))
                    assert (page.kind, page.name) == (RouteKind.INDEX, route.name)
    return was_taken


def _letters(text):
    return re.sub(r"[-_.!]", "", text).lower()


def _filters(ecosystem, path, content_type, data):
    """Hide every other version. What is given must be readable again, and have none of those."""
    rule = _RULES[ecosystem]
    route = route_of(rule, _INDEX, HttpRequest("GET", path))
    index = taken(read_index, rule, route, content_type, data, refusal=Unreadable)
    if index is None:
        return False
    for accept in _ACCEPTS:
        answer = taken(index.filtered, route, accept, _is_odd, refusal=Unreadable)
        if answer and not answer.is_gone:
            again = read_index(rule, route, answer.content_type, b"".join(answer.pieces()))
            assert again.filtered(route, accept, _is_odd).hidden == []
    return bool(index.dates)


def _is_odd(package):
    return sum(package.version.encode()) % 2 == 1


_LINKS = [{"url": f"../a-{number}.0.zip", "upload-time": _TIME, "hashes": {"md5": "0"}} for number in (1, 2)]


@target(
    json.dumps({"files": _LINKS, "versions": ["1.0", "2.0"]}),
    json.dumps({"info": {"version": "2.0"}, "releases": {"1.0": _LINKS[:1], "2.0": _LINKS[1:]}}),
    f'<base href="/x/"><!-- a --><a href="a-1.0.zip#md5=0" data-upload-time={_TIME}>a</a><a href=\'a-2.0.zip\'>',
    words="yanked core-metadata requires-python urls null true https:// //[ &amp; &#47; <meta name=pypi: .whl \\ud83d",
)
def pypi_index(data):
    forms = [("/simple/a/", "application/json"), ("/simple/a/", "text/html"), ("/pypi/a/json", "application/json")]
    return sum(_filters("pypi", path, content_type, data) for path, content_type in forms)


@target(
    json.dumps(
        {
            "dist-tags": {"latest": "1.0.1", "next": "2.0.0-rc.2"},
            "versions": {
                version: {"dist": {"tarball": f"/a/-/a-{version}.tgz"}, "scripts": {"install": "x"}}
                for version in ("1.0.0", "1.0.1", "2.0.0-rc.1", "2.0.0-rc.2")
            },
            "time": {"modified": _TIME, "1.0.0": _TIME},
        }
    ),
    words="deprecated name unpublished stagedVersions null true [] {} https:// \\ud83d",
)
def npm_index(data):
    return _filters("npm", "/a", "application/json", data)


@target(
    f'{{"vers": "1.0.0", "pubtime": "{_TIME}"}}\n{{"vers": "1.0.1+b"}}\n',
    f"v1.0.0 {_TIME}\nv1.0.1\n",
    '{"Version": "v1.0.0"}',
    words="null +incompatible -rc.1",
)
def line_index(data):
    forms = [("cargo", "/1/a"), ("go", "/m.example/@v/list"), ("go", "/m.example/@latest")]
    return sum(_filters(ecosystem, path, "text/plain", data) for ecosystem, path in forms)
