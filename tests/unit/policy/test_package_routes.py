"""Which package a request is for, on each registry's layout, beside the near misses that must have no route."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from egressgate.proxy.policy.destination import Destination
from egressgate.proxy.policy.ecosystems import Ecosystem, normalise
from egressgate.proxy.policy.package_routes import route_of
from egressgate.proxy.policy.packages import PackagesRule
from egressgate.proxy.policy.request_rules import HttpRequest

INDEX, FILES = Destination("index.example", 443), Destination("files.example", 443)
SHA = "ab" * 32
WHEEL = "a_b-1.0-py3-none-any.whl"


def route(registry, target, method="GET", headers=(), **keys):
    """`registry` is an ecosystem and the path of its index. A target that starts with `files:` is on another host."""
    ecosystem, path = registry.split()
    rule = PackagesRule(Ecosystem(ecosystem), f"https://index.example{path}", **keys)
    destination = FILES if target.startswith("files:") else INDEX
    return route_of(rule, destination, HttpRequest(method, target.removeprefix("files:"), headers))


def summary(found):
    return found and " ".join(filter(None, (found.kind, found.name, found.version, "listed" * found.must_be_listed)))


ROUTES = {
    "pypi /simple/": {
        "/simple/a-b/": "index a-b",
        "/simple/A_.b": "index a-b",
        "/simple/json": "index json",
        "/pypi/A.b/json": "index a-b",
        "/pypi/a/1.0%2Bcpu/json": "index a",
        f"files:/packages/aa/bb/{SHA}/{WHEEL}": "download a-b 1.0",
        f"files:/packages/aa/bb/{SHA}/{WHEEL}.metadata": "version a-b 1.0",
        "files:/A.B-1%212.0%2Bcpu-7x-cp313-cp313-linux_x86_64.whl": "download a-b 1!2.0+cpu",
        "files:/packages/2.7/p/python-dateutil/python-dateutil-2.8.2.tar.gz": "download python-dateutil 2.8.2",
        "files:/pdf-2-text-1.0-rc1.zip": "download pdf-2-text 1.0-rc1",
        "files:/py-3to2-1.1.tar.bz2": "download py-3to2 1.1",
        "/simple/a-b/a_b-1.0.tar.gz": "download a-b 1.0",
        "/simple/a-b/1.0/a_b-1.0.tar.gz": "download a-b 1.0",
        "/simple/evil/a_b-1.0.tar.gz": "download a-b 1.0 listed",
        "/packages/evil/1.0/a_b-1.0.tar.gz": "download a-b 1.0 listed",
        "/packages/a-b/2.0/a_b-1.0.tar.gz": "download a-b 1.0 listed",
        "files:/a-1-2.tar.gz": None,
        "files:/a-1.0-2.tar.gz": None,
        "files:/a-2004d.tar.gz": None,
        "files:/a-1.0-py2.7.egg": None,
        "files:/a-b-1.0-py3-none-any.whl": None,
        "files:/a-1.0.tar.gz.metadata.metadata": None,
        f"files:/evil-1.0.tar.gz/{WHEEL}": None,
        f"files:/evil.jar!/{WHEEL}": None,
        f"files:/evil-1.0.tar.gz;/{WHEEL}": None,
        f"files:/evil-1.0.tar.gz%3F/{WHEEL}": None,
        f"files:/evil-1.0.tar.gz#/{WHEEL}": None,
        f"files:/{SHA}": None,
        "files:/a/-/a-1.0.0.tgz": None,
        "files:/@s/a/-/@s/a-1.0.0.tgz": None,
        "files:/m.example/@v/v1.0.0-1.zip": None,
        f"files:/api/v4/groups/1/-/packages/pypi/files/{SHA}/{WHEEL}": "download a-b 1.0",
        "files:/simple/a/": None,
        "/simple/": None,
        "/simple/a/b/": None,
        "/simple/a/?format=json": None,
        "/simple/a/../evil/": None,
        "/simple/a%2F..%2Fevil/": None,
        "/simple//a/": None,
        "/simple/%61/": None,
        "/pypi/a/any-text/json": None,
        "/search/": None,
        "/legacy/": None,
    },
    "pypi /artifactory/api/pypi/all/simple/": {
        "/artifactory/api/pypi/all/simple/a/": "index a",
        "/artifactory/api/pypi/all/pypi/a/1.0/json": "index a",
        f"/artifactory/api/pypi/all/packages/packages/aa/bb/{SHA}/{WHEEL}": "download a-b 1.0",
        f"/artifactory/api/pypi/all/a-b/1.0/{WHEEL}": "download a-b 1.0",
        f"/artifactory/api/pypi/other/a-b/1.0/{WHEEL}": "download a-b 1.0 listed",
        "/artifactory/api/pypi/other/simple/a/": None,
        "/simple/a/": None,
    },
    "pypi /me/dev/+simple/": {
        "/me/dev/+simple/a/": "index a",
        f"/me/dev/+f/abc/def/{WHEEL}": "download a-b 1.0",
        f"/root/pypi/%2Bf/abc/def/{WHEEL}": "download a-b 1.0 listed",
        "/+login": None,
    },
    "pypi /api/v4/projects/acme%2Ftools/packages/pypi/simple/": {
        "/api/v4/projects/acme%2Ftools/packages/pypi/simple/a": "index a",
        f"/api/v4/projects/acme%2Ftools/packages/pypi/files/{SHA}/{WHEEL}": "download a-b 1.0",
        f"/api/v4/projects/7/packages/pypi/files/{SHA}/{WHEEL}": "download a-b 1.0 listed",
    },
    "pypi /whl/cpu/": {
        "/whl/cpu/a/": "index a",
        f"/whl/cpu/{WHEEL}": "download a-b 1.0",
        f"/whl/{WHEEL}": "download a-b 1.0 listed",
    },
    "npm /": {
        "/a": "index a",
        "/JSONStream/": "index JSONStream",
        "/a.tgz": "index a.tgz",
        **dict.fromkeys(("/@s/a", "/@s%2fa", "/@s%2Fa", "/%40s%2Fa", "/@s/a/latest"), "index @s/a"),
        "/@s/_a": "index @s/_a",
        "/-/package/@s%2fa/dist-tags": "index @s/a",
        "/a/1.0.0": "version a 1.0.0",
        "/@s%2fa/1.0.0-rc.1": "version @s/a 1.0.0-rc.1",
        "/-/npm/v1/attestations/@s%2fa@1.0.0": "version @s/a 1.0.0",
        "/-/npm/v1/keys": "read",
        "/a-1.0.0/-/a-1.0.0-2.0.0.tgz": "download a-1.0.0 2.0.0",
        "/a/-/a-1.0.0-2.0.0.tgz": "download a 1.0.0-2.0.0",
        "/a/-/a-3.0.0beta1.tgz": "download a 3.0.0beta1",
        "/@s/a/-/a-1.0.0.tgz": "download @s/a 1.0.0",
        "/%40s/a/-/a-1.0.0.tgz": "download @s/a 1.0.0",
        "/@s%2fa/-/a-1.0.0.tgz": "download @s/a 1.0.0",
        "/@s/a/-/@s/a-1.0.0.tgz": "download @s/a 1.0.0",
        f"/download/@s/a/1.0.0/{SHA}": "download @s/a 1.0.0",
        "files:/any/prefix/@s/a/-/a-1.0.0.tgz": "download @s/a 1.0.0",
        "/evil/a/-/a-1.0.0.tgz": "download a 1.0.0 listed",
        "/evil/-/a-1.0.0.tgz": None,
        "/a/-/evil-1.0.0.tgz": None,
        "/a/-/@evil/a-1.0.0.tgz": None,
        "/@s/a/-/@evil/a-1.0.0.tgz": None,
        "/@evil/x/a/-/a-1.0.0.tgz": None,
        "/@evil//a/-/a-1.0.0.tgz": None,
        "/%2540evil/a/-/a-1.0.0.tgz": None,
        "/evil/-/evil-1.0.0.tgz/a/-/a-1.0.0.tgz": None,
        "/a/-/a-latest.tgz": None,
        "/a%2fb": None,
        "/evil.": None,
        "/a?write=true": None,
        "/a/-rev/1": None,
        "/@s": None,
        "files:/a": None,
        **dict.fromkeys(("/", "/-/all", "/-/whoami", "/-/v1/search", "/-/user/token", "/_session", "/_changes")),
    },
    "npm /api/v4/groups/1/-/packages/npm/": {
        "/api/v4/groups/1/-/packages/npm/@s%2fa": "index @s/a",
        "/api/v4/groups/1/-/packages/npm/@s/a/-/@s/a-1.0.0.tgz": "download @s/a 1.0.0",
        "/api/v4/projects/2/packages/npm/@s/a/-/@s/a-1.0.0.tgz": "download @s/a 1.0.0 listed",
        "/api/v4": None,
    },
    "cargo /index/": {
        "/index/config.json": "read",
        "/index/1/a": "index a",
        "/index/2/ab": "index ab",
        "/index/3/a/abc": "index abc",
        "/index/a_/bc/a_bc": "index a-bc",
        "/api/v1/crates/A_bc/1.0.0/download": "download a-bc 1.0.0",
        "files:/crates/a/1.0.0+b.1/download": "download a 1.0.0+b.1",
        "files:/crates/a-1/a-1-1.0.0-2.0.0.crate": "download a-1 1.0.0-2.0.0",
        "files:/crates/ab/cd/abcd/abcd-1.0.0%2Bb.crate": "download abcd 1.0.0+b",
        "files:/crates/3/a/abc-1.0.0.crate": "download abc 1.0.0",
        "files:/x/a/1.0.0/a-1.0.0.crate": "download a 1.0.0",
        "files:/x/a/1.0.0.crate": "download a 1.0.0",
        f"files:/a/1.0.0/{SHA}": "download a 1.0.0",
        "files:/crates/evil/a-1.0.0.crate": None,
        "files:/x/evil/1.0.0/a-1.0.0.crate": None,
        "files:/x/a/2.0.0/a-1.0.0.crate": None,
        "files:/x/evil/1.0.0/download/a/1.0.0/download": None,
        "files:/x/evil-1.0.0.crate/a-1.0.0.crate": None,
        "files:/crates/a/latest/download": None,
        f"files:/{SHA}": None,
        f"files:/download/@s/a/1.0.0/{SHA}": None,
        "files:/index/1/a": None,
        "/index/ev/il/abcd": None,
        "/index/ab/cd/ABCD": None,
        **dict.fromkeys(("/index/", "/me", "/api/v1/crates", "/api/v1/crates/new", "/api/v1/crates/a/owners")),
    },
    "cargo /cargo/ours/index/": {
        "/cargo/ours/v1/crates/a/1.0.0/download": "download a 1.0.0",
        "/cargo/theirs/v1/crates/a/1.0.0/download": "download a 1.0.0 listed",
    },
    "go /go/": {
        "/go/m.example/!a/b/@v/list": "index m.example/A/b",
        "/go/m.example/%21a/@latest": "index m.example/A",
        "/go/m.example/@v/list": "index m.example",
        "/go/m.example/a/@v/v1.0.0-!r!c1.info": "version m.example/a v1.0.0-RC1",
        "/go/m.example/a/@v/v2.0.0+incompatible.zip": "download m.example/a v2.0.0+incompatible",
        "/go/m.example/a/@v/v1.0.0.mod": "read m.example/a",
        "/go/m.example/a/@v/main.info": "read m.example/a",
        "files:/cache/m.example/a/@v/v1.0.0.zip": "download m.example/a v1.0.0",
        "files:/evil.example/m.example/a/@v/v1.0.0.zip": "download evil.example/m.example/a v1.0.0",
        "/go/sumdb/sum.example/supported": "read",
        "/go/sumdb/sum.example/latest": "read",
        "/go/sumdb/sum.example/tile/8/0/x001/234.p/5": "read",
        "/go/sumdb/sum.example/lookup/m.example/!a@v1.0.0-!r!c1": "read m.example/A",
        "files:/lookup/m.example/a@v1.0.0": "read m.example/a",
        "files:/tile/8/1/002": "read",
        "/go/m.example/a/@v/main.zip": None,
        "/go/m.example/a/@v/v1.0.zip": None,
        "/go/m.example/a/@v/v1.0.0+other.zip": None,
        "/go/m.example/A/@v/list": None,
        "/go/m.example/!1/@v/list": None,
        "/go/evil.example/@v/v1.0.0.zip/m.example/@v/list": None,
        "/go/other/m.example/a/@v/v1.0.0.zip": None,
        "/m.example/a/@v/v1.0.0.zip": None,
        "/go/sumdb/sum.example/tile/8/0/any-text": None,
        "/go/sumdb/sum.example/lookup/m.example/a": None,
        "files:/m.example/a/@v/list": None,
    },
}
CASES = [(registry, *case) for registry, cases in ROUTES.items() for case in cases.items()]
READS = [(registry, target) for registry, target, expected in CASES if expected]


@pytest.mark.parametrize(("registry", "target", "expected"), CASES)
def test_a_path_is_for_one_package_or_has_no_route(registry, target, expected):
    assert summary(route(registry, target)) == expected


def test_a_read_may_be_a_head_or_a_range_and_can_carry_nothing():
    for registry, target in READS:
        assert route(registry, target, "HEAD") == route(registry, target, headers=[("Range", "bytes=-9")]) is not None
        for method in ("PUT", "POST", "DELETE", "PATCH", "OPTIONS", "get"):
            assert route(registry, target, method, audit=True) is None
        for query in ("?", "?a=b", ";a=b", "#a"):
            assert route(registry, target + query) is None
        for name in ("Content-Length", "Transfer-Encoding", "X-HTTP-Method-Override", "X_Original_URL"):
            assert route(registry, target, headers=[(name, "1")]) is None


@pytest.mark.parametrize("path", ["advisories/bulk", "audits/quick", "audits"])
def test_an_audit_is_a_switch(path):
    target = f"/npm/-/npm/v1/security/{path}"
    assert summary(route("npm /npm/", target, "POST", [("Content-Length", "9")], audit=True)) == "audit"
    assert route("npm /npm/", target, "POST") is None
    for other in (f"files:{target}", f"{target}?a", f"{target}/x", f"/x{target}"):
        assert route("npm /npm/", other, "POST", audit=True) is None


@pytest.mark.parametrize(
    ("registry", "target", "page"),
    [
        ("pypi /r/simple/", f"files:/{WHEEL}", "/r/simple/a-b/"),
        ("npm /r/", "/r/@s/JSONStream/-/JSONStream-1.0.0.tgz", "/r/@s%2fJSONStream"),
        ("cargo /r/", "files:/crates/A_bc/1.0.0/download", "/r/a_/bc/a_bc"),
        ("go /r/", "/r/m.example/%21a/@v/v1.0.0.zip", "/r/m.example/!a/@v/list"),
    ],
)
def test_a_download_leads_to_its_own_page_as_the_registry_spells_it(registry, target, page):
    download = route(registry, target)
    assert download.page == page
    assert summary(route(registry, page)) == f"index {download.name}"


def test_another_port_is_another_host():
    rule = PackagesRule(Ecosystem.NPM, "http://index.example/")
    ports = [port for port in (80, 443) if route_of(rule, Destination(INDEX.host, port), HttpRequest("GET", "/a"))]
    assert ports == [80]


SEEDED = settings(max_examples=300, derandomize=True, database=None, deadline=None)


@SEEDED
@given(
    st.lists(st.sampled_from(["a", "B", "2", "10", "v1", "rc1", "post", "1.0"]), min_size=1, max_size=4).map("-".join),
    st.sampled_from(["1", "1.0", "1.0-1", "1.0-rc1", "1.0.post2", "2-dev3", "1+a-1", "v1.0"]),
)
def test_an_sdist_is_never_taken_for_another_projects(name, version):
    found = route("pypi /simple/", f"files:/{name}-{version}.tar.gz")
    assert found is None or (found.name, found.version) == (normalise(Ecosystem.PYPI, name), version)


@SEEDED
@given(
    st.sampled_from(READS),
    st.integers(0, 200),
    st.sampled_from(
        ["/../", "/./", "//", "%2e", "%252f", "%5c", "\\", ";", "%3b", "%00", " ", "\n", "é", "\uff11", "%"]
    ),
)
def test_nothing_that_origins_read_differently_has_a_route(read, place, text):
    registry, target = read
    start = target.index("/") + 1
    place = start + place % (len(target) - start)
    assert route(registry, target[:place] + text + target[place:]) is None
