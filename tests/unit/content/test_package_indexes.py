"""Indexes read into dates, and given again without what is refused."""

import json
import tracemalloc
from datetime import UTC, datetime
from html.parser import HTMLParser
from urllib.parse import urlsplit

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from egressgate.proxy.content.errors import ContentTooLarge, Unreadable
from egressgate.proxy.content.packages import index_request, read_index
from egressgate.proxy.policy.destination import Destination
from egressgate.proxy.policy.ecosystems import Ecosystem, version_key
from egressgate.proxy.policy.package_routes import route_of
from egressgate.proxy.policy.packages import Package, PackagesRule
from egressgate.proxy.policy.request_rules import HttpRequest

OLD, NEW = "2020-01-01T00:00:00.123456Z", "2030-01-01T00:00:00Z"
CUT_OFF = datetime(2025, 1, 1, tzinfo=UTC).timestamp()
JSON, HTML = "application/vnd.pypi.simple.v1+json", "application/vnd.pypi.simple.v1+html"
PIP = f"{JSON}, {HTML}; q=0.1, text/html; q=0.01"
ABBREVIATED = "application/vnd.npm.install-v1+json"
NPM = f"{ABBREVIATED}; q=1.0, application/json; q=0.8, */*"
SEEDED = settings(max_examples=100, derandomize=True, database=None, deadline=None)
PAGES = {"pypi": "/r/simple/a/", "npm": "/r/a", "cargo": "/r/1/a", "go": "/r/m.example/a/@v/list"}


def seconds(text):
    return datetime.fromisoformat(text).timestamp()


def is_old(package):
    return package.published is not None and package.published < CUT_OFF


class Page:
    def __init__(self, ecosystem, body, content_type="application/json", path=None):
        folder = "/r/simple/" if ecosystem == "pypi" else "/r/"
        self.rule = PackagesRule(Ecosystem(ecosystem), f"https://index.example{folder}")
        self.route = self.route_of(path or PAGES[ecosystem])
        text = body if isinstance(body, str | bytes) else json.dumps(body)
        self.index = read_index(self.rule, self.route, content_type, text.encode() if isinstance(text, str) else text)

    def route_of(self, url):
        parts = urlsplit(url)
        return route_of(self.rule, Destination(parts.hostname or "index.example", 443), HttpRequest("GET", parts.path))

    def date_of(self, url):
        return self.index.dates.get(self.route_of(url).key, "unlisted")

    def text(self, accept="", keep=is_old, path=None):
        self.answer = self.index.filtered(self.route_of(path) if path else self.route, accept, keep)
        body = b"".join(self.answer.pieces())
        assert len(body) == self.answer.length
        return body.decode()

    def json(self, *arguments, **options):
        return json.loads(self.text(*arguments, **options))


def links_of(text):
    links, parser = [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tag == "a" and links.append(dict(attributes))
    parser.feed(text)
    return links


# PyPI.


def file(name, time=OLD, folder="https://files.example/x/", **more):
    return {"filename": name, "url": folder + name, "hashes": {}, "upload-time": time} | more


def simple(*files, **more):
    return Page("pypi", {"meta": {"api-version": "1.1"}, "name": "a", "files": files} | more, JSON)


def test_a_new_wheel_of_an_old_version_has_its_own_date():
    sdist, wheel = file("a-1.0.tar.gz", future={"key": 1}), file("a-1.0-py3-none-any.whl", NEW)
    page = simple(sdist, wheel, file("a-2.0.tar.gz", NEW), file("a-2.0.zip", NEW), versions=["1.0.0", "2.0"])
    assert page.date_of(sdist["url"]) == seconds(OLD)
    assert page.date_of(wheel["url"]) == page.date_of(wheel["url"] + ".metadata") == seconds(NEW)
    assert page.json(PIP) == {"meta": {"api-version": "1.1"}, "name": "a", "files": [sdist], "versions": ["1.0.0"]}
    assert page.answer.hidden == [Package("a", "1.0", seconds(NEW)), Package("a", "2.0", seconds(NEW))]
    assert len(page.json(PIP, lambda _: True)["files"]) == 4


@pytest.mark.parametrize("time", [None, "", "soon", "1970-01-01T00:00:00Z", "0001-01-01T00:00:00+01:00"])
def test_what_is_no_date_is_not_an_old_one(time):
    assert simple(file("a-1.0.tar.gz", time)).index.dates == {"a-1.0.tar.gz": None}


def test_a_file_cannot_borrow_a_date():
    page = simple(
        file("a-1.0.tar.gz", folder="../../files/"),
        file("a-2.0.tar.gz", folder="/shared/"),
        file("a-3.0.tar.gz", NEW),
        file("a-3.0.tar.gz", folder="https://files.example/y/"),
        file("a-4.0.tar.gz", NEW, filename="a-1.0.tar.gz"),
        file("other-1.0.tar.gz"),
        file("a-1.0-py2.7.egg"),
    )
    assert page.date_of("/r/files/a-1.0.tar.gz") == page.date_of("/shared/a-2.0.tar.gz") == seconds(OLD)
    assert page.date_of("https://files.example/redirected/a-2.0.tar.gz") == seconds(OLD)
    assert page.date_of("/strangers/a-1.0.tar.gz") == page.date_of("/r/other-1.0.tar.gz") == "unlisted"
    assert page.date_of("/r/a-3.0.tar.gz") == page.date_of("/r/a-4.0.tar.gz") == seconds(NEW)
    assert len(page.json(PIP, lambda _: True)["files"]) == 5


@pytest.mark.parametrize(
    ("accept", "expected"),
    [
        (PIP, JSON),
        ("application/vnd.pypi.simple.latest+json", JSON),
        (HTML, HTML),
        (f"{JSON};q=0.1, {HTML}", HTML),
        *((accept, "text/html") for accept in ("text/html", "*/*", "", f"{JSON};q=0")),
    ],
)
def test_a_client_gets_the_form_that_it_asked_for(accept, expected):
    page = simple(file("a-1.0.tar.gz"), file("a-2.0.tar.gz", NEW))
    text = page.text(accept)
    assert page.answer.content_type.partition(";")[0] == expected
    assert text.startswith("{" if expected == JSON else "<!DOCTYPE html>")
    assert ("a-1.0" in text, "a-2.0" in text) == (True, False)
    assert index_request(page.rule, page.route) == ("/r/simple/a/", PIP)


def test_html_from_json_says_all_that_the_json_did():
    reason = '"><a href="a-9.tar.gz">'
    more = {"requires-python": ">=3.9", "core-metadata": {"sha256": "cd"}, "hashes": {"md5": "0", "sha256": "ab"}}
    page = simple(file("a-1.0.tar.gz", yanked=reason, **more), file("a-1.1.zip", yanked=True), file("a-1.2.zip"))
    first, second, third = links_of(page.text("text/html"))
    assert first == {
        "href": "https://files.example/x/a-1.0.tar.gz#sha256=ab",
        "data-requires-python": ">=3.9",
        "data-yanked": reason,
        "data-core-metadata": "sha256=cd",
        "data-dist-info-metadata": "sha256=cd",
        "data-upload-time": OLD,
    }
    assert (second["data-yanked"], "data-yanked" in third) == ("", False)


def test_a_mirrors_html_is_read_as_clients_read_it():
    text = f"""\ufeff<html><head><meta name="pypi:repository-version" content="1.0"><BASE href="/shared/"></head>
        <!-- <a href="a-0.1.zip" data-upload-time="{OLD}"> --><a href="../">Parent</a>
        <A data-requires-python=">=3,&lt;4" HREF='a-1.0%2Bx.zip?a&copy=1#md5=0' data-yanked
           data-upload-time={OLD} onclick="x">anything</A>
        <a href=a-2.0.zip data-upload-time="{NEW}">a-1.0.zip</a><a href="a-3.0.zip">a-3.0.zip"""
    page = Page("pypi", text, "text/html; charset=UTF-8")
    dates = {"/shared/a-1.0+x.zip": seconds(OLD), "/shared/a-2.0.zip": seconds(NEW), "/shared/a-3.0.zip": None}
    assert {path: page.date_of(path) for path in dates} == dates
    assert page.date_of("/shared/a-0.1.zip") == "unlisted"
    given = page.text(PIP)
    link = {"href": "a-1.0%2Bx.zip?a&copy=1#md5=0", "data-requires-python": ">=3,<4", "data-yanked": ""}
    assert links_of(given) == [link | {"data-upload-time": OLD}]
    assert all(part in given for part in ('<base href="/shared/">', "pypi:repository-version", ">a-1.0+x.zip</a>"))


def release(name, time):
    return {"url": f"https://files.example/{name}", "upload_time": time[:19], "upload_time_iso_8601": time}


def test_poetrys_page_of_a_version_has_only_the_files_that_pass():
    old, new = release("a-1.0.tar.gz", OLD), release("a-1.0-py3-none-any.whl", NEW)
    page = Page("pypi", {"info": {"version": "1.0"}, "urls": [old, new]}, path="/r/pypi/A/1.0/json")
    assert index_request(page.rule, page.route) == ("/r/pypi/a/1.0/json", "application/json")
    assert page.json() == {"info": {"version": "1.0"}, "urls": [old]}
    assert page.text(keep=lambda _: False) == ""
    assert (page.answer.is_gone, page.answer.hidden[0].version) == (True, "1.0")


def test_a_projects_json_falls_back_on_the_newest_final_release():
    times = {"1.9": OLD, "1.10": OLD, "2.0rc1": OLD, "2.0": NEW}
    releases = {version: [release(f"a-{version}.tar.gz", time)] for version, time in times.items()}
    document = {"info": {"version": "2.0", "requires_dist": ["b"]}, "releases": releases, "urls": releases["2.0"]}
    page = Page("pypi", document, path="/r/pypi/a/json")
    assert page.json(keep=lambda _: True) == document
    given = page.json()
    assert (given["info"]["version"], given["info"]["requires_dist"], given["urls"]) == ("1.10", None, releases["1.10"])
    assert list(given["releases"]) == ["1.9", "1.10", "2.0rc1"]


@SEEDED
@given(st.dictionaries(st.tuples(st.integers(0, 5), st.sampled_from([".zip", "-py3-none-any.whl"])), st.booleans()))
def test_each_form_of_a_page_offers_just_the_files_whose_downloads_pass(ages):
    files = [file(f"a-{number}{form}", OLD if old else NEW) for (number, form), old in ages.items()]
    page = simple(*files)
    passing = [each["url"] for each in files if page.date_of(each["url"]) < CUT_OFF]
    assert len(passing) == sum(ages.values())
    assert [each["url"] for each in page.json(PIP)["files"]] == passing
    assert [link["href"] for link in links_of(page.text("text/html"))] == passing
    mirror = Page("pypi", page.text("text/html", lambda _: True), "text/html")
    assert (mirror.index.dates, mirror.text("text/html")) == (page.index.dates, page.text("text/html"))


# npm.


def manifest(version, **more):
    return {"name": "a", "version": version, "dist": {"tarball": f"https://index.example/r/a/-/a-{version}.tgz"}} | more


def document(times, tags, **manifests):
    versions = {version: manifest(version, **manifests.get(version, {})) for version in times}
    return {"name": "a", "dist-tags": tags, "versions": versions, "time": {"modified": NEW} | times, "readme": "Hi"}


def test_the_full_document_loses_only_the_hidden_versions():
    whole = document({"1.0.0": OLD, "2.0.0": NEW}, {"latest": "2.0.0"})
    page = Page("npm", whole | {"stagedVersions": {"versions": {"3.0.0": manifest("3.0.0")}}})
    assert page.json("application/json") == document({"1.0.0": OLD}, {"latest": "1.0.0"})
    assert page.json("*/*", lambda _: True) == whole
    assert page.date_of("/r/a/-/a-2.0.0.tgz") == page.date_of("/r/a/2.0.0") == seconds(NEW)
    assert index_request(page.rule, page.route) == ("/r/a", "application/json")


def test_the_abbreviated_document_has_what_an_install_needs():
    needed = {"dependencies": {"b": "1"}, "bin": {"a": "a.js"}, "os": ["linux"], "libc": ["musl"], "deprecated": "No"}
    more = {"1.0.0": needed | {"readme": "Long", "scripts": {"postinstall": "x"}}, "1.1.0": {"scripts": {"test": "x"}}}
    page = Page("npm", document({"1.0.0": OLD, "1.1.0": OLD, "2.0.0": NEW}, {"latest": "2.0.0"}, **more))
    versions = {"1.0.0": manifest("1.0.0", **needed, hasInstallScript=True), "1.1.0": manifest("1.1.0")}
    expected = {"name": "a", "modified": NEW, "dist-tags": {"latest": "1.1.0"}, "versions": versions}
    assert (page.json(NPM), page.answer.content_type) == (expected, ABBREVIATED)
    undated = Page("npm", expected, ABBREVIATED)
    assert undated.index.dates == {"1.0.0": None, "1.1.0": None}
    assert undated.json(NPM, lambda _: True) == expected


@pytest.mark.parametrize(
    ("tag", "hidden", "others", "expected"),
    [
        ("latest", "2.0.0", "1.10.0 1.9.0 2.0.0-win32-x64 3.0.0 2.0.0beta", "1.10.0"),
        ("latest", "2.0.0", "1.0.0 1.6.6", "1.0.0"),
        ("latest", "2.0.0", "1.6.6", "1.6.6"),
        ("latest", "2.0.0", "3.0.0 1.0.0-rc.1", None),
        ("latest", "1.0.0-beta.10", "1.0.0-beta.9 1.0.0-beta.2 0.9.0", "1.0.0-beta.9"),
        ("next", "2.0.0-rc3", "2.0.0-rc2 1.0.0 2.0.0-beta1", "2.0.0-rc2"),
        ("canary", "2.0.0-canary-ff12ab3-20300101", "2.0.0-canary-0c12ab3-20200101", "2.0.0-canary-0c12ab3-20200101"),
        ("linux", "2.0.0-linux-x64", "1.0.0-linux-x64 1.1.0-linux-x86 1.1.0-win32-x64 1.1.0", "1.0.0-linux-x64"),
        ("linux", "2.0.0-linux-x64", "1.1.0-win32-x64 1.1.0", None),
        ("v4", "4.1.0", "4.0.0 3.0.0 5.0.0", "4.0.0"),
        ("v4", "4.0.0", "3.0.0 5.0.0", None),
    ],
)
def test_a_tag_moves_down_to_a_version_of_its_own_kind(tag, hidden, others, expected):
    times = dict.fromkeys(others.split(), OLD) | {hidden: NEW}
    whole = document(times, {tag: hidden}, **{"1.6.6": {"deprecated": "Broken"}})
    whole["time"]["1.99.0"] = OLD  # It was unpublished.
    page = Page("npm", whole)
    assert page.json(NPM)["dist-tags"].get(tag) == page.json(path="/r/-/package/a/dist-tags").get(tag) == expected
    tagged = page.text(path=f"/r/a/{tag}")
    assert (json.loads(tagged)["version"] if tagged else None, page.answer.is_gone) == (expected, not expected)
    assert [package.version for package in page.answer.hidden] == [hidden]
    assert "1.99.0" not in page.index.dates


VERSIONS = st.builds("{}.{}.0{}".format, st.integers(0, 2), st.integers(9, 10), st.sampled_from(["", "-rc.1", "-x64"]))


@SEEDED
@given(st.dictionaries(VERSIONS, st.sampled_from([OLD, NEW]), min_size=1), st.sampled_from([NPM, "*/*"]), st.data())
def test_no_tag_names_a_hidden_or_a_higher_version(times, accept, data):
    tags = {tag: data.draw(st.sampled_from(sorted(times))) for tag in ("latest", "next")}
    given = Page("npm", document(times, tags)).json(accept)
    assert list(given["versions"]) == [version for version, time in times.items() if time == OLD]
    for tag, before in tags.items():
        after = given["dist-tags"].get(tag)
        assert after == before or times[before] == NEW
        if after:
            assert times[after] == OLD
            assert version_key(Ecosystem.NPM, after) <= version_key(Ecosystem.NPM, before)
            assert "-" in before or "-" not in after


def test_a_tarball_outside_the_repository_is_known_only_by_its_listed_address():
    whole = document({"1.0.0": OLD}, {}, **{"1.0.0": {"dist": {"tarball": "https://index.example/7/a/-/a-1.0.0.tgz"}}})
    page = Page("npm", whole)
    assert (page.date_of("/7/a/-/a-1.0.0.tgz"), page.date_of("/8/a/-/a-1.0.0.tgz")) == (seconds(OLD), "unlisted")


def test_what_authors_have_really_published_is_read():
    odd = {"1.0.0": {"dist": [], "scripts": "x", "deprecated": True, "description": "\\ud83d \U0001f600 \ud83d"}}
    page = Page("npm", document({"1.0.0": OLD, "nightly": OLD}, {"latest": "1.0.0", "odd": {}}, **odd))
    assert page.json()["versions"]["1.0.0"]["description"] == "\\ud83d \U0001f600 \ufffd"
    assert (list(page.json(NPM)["versions"]), page.json(NPM)["dist-tags"]) == (["1.0.0"], {"latest": "1.0.0"})
    unpublished = {"name": "a", "time": {"unpublished": {"versions": ["1.0.0"]}, "1.0.0": OLD}}
    assert (Page("npm", unpublished).json(), Page("npm", unpublished).index.dates) == (unpublished, {})


def test_a_large_document_is_not_copied():
    large = {"dependencies": {f"package-{number}": "^1.2.3" for number in range(400)}}
    versions = [f"1.0.{number}" for number in range(500)]
    body = json.dumps(document(dict.fromkeys(versions, OLD), {}, **dict.fromkeys(versions, large))).encode()
    tracemalloc.start()
    try:
        page = Page("npm", body)
        assert max(map(len, page.index.filtered(page.route, "*/*", is_old).pieces())) < 2**17
        assert tracemalloc.get_traced_memory()[1] < len(body) / 4
        page.index.filtered(page.route, NPM, is_old)
        assert len(body) + tracemalloc.get_traced_memory()[1] < page.index.weight
    finally:
        tracemalloc.stop()


# Cargo and Go.


def test_cargos_lines_are_kept_or_dropped_whole():
    times = {"1.0.0": OLD, "1.1.0+b": NEW, "1.2.0": None, "0.9.0": OLD}
    lines = [json.dumps({"name": "a", "vers": version, "pubtime": time}) for version, time in times.items()]
    page = Page("cargo", "\r\n".join([*lines[:2], "", *lines[2:]]), "text/plain")
    assert page.text().splitlines() == [lines[0], lines[3]]
    dates = [page.date_of(f"/crates/a/{version}/download") for version in ("1.1.0%2Bb", "1.2.0", "2.0.0")]
    assert dates == [seconds(NEW), None, "unlisted"]


def test_gos_list_and_latest_lose_a_denied_version_and_have_no_dates():
    def keep(package):
        return package.version != "v1.1.0"

    page = Page("go", f"v1.0.0 {OLD}\nv1.1.0 {OLD}\n\nmain\nv2.0.0+incompatible", "text/plain")
    assert page.text(keep=keep) == f"v1.0.0 {OLD}\nv2.0.0+incompatible"
    assert set(page.index.dates.values()) == {None}
    latest = Page("go", {"Version": "v1.1.0", "Time": OLD}, path="/r/m.example/a/@latest")
    assert latest.json(keep=lambda _: True) == {"Version": "v1.1.0", "Time": OLD}
    assert (latest.text(keep=keep), latest.answer.is_gone) == ("", True)
    assert latest.answer.hidden == [Package("m.example/a", "v1.1.0")]


@pytest.mark.parametrize(
    ("ecosystem", "body", "content_type"),
    [
        *(("pypi", body, JSON) for body in ("", "[]", "{}", '{"files": [{}]}', '{"files": []} {}', b'{"\xff": 1}')),
        ("pypi", '{"files": []}', "text/plain"),
        pytest.param("pypi", '<a href="' + "<a " * 2**15, "text/html", id="endless tag"),
        *(("npm", body, "application/json") for body in ("<html>", '{"error": "no"}', '{"versions": []}')),
        pytest.param("npm", '{"versions": ' + "[" * 2**17, "application/json", id="deep"),
        ("cargo", '{"vers": "1.0.0"}\n{"vers": "2.0', "text/plain"),
    ],
)
def test_what_cannot_be_read_fails_closed(ecosystem, body, content_type):
    with pytest.raises(Unreadable):
        Page(ecosystem, body, content_type)


def test_a_page_that_would_take_many_times_its_size_is_refused(monkeypatch):
    with pytest.raises(ContentTooLarge, match="too many values"):
        Page("pypi", '{"files": [' + "0," * 2**18 + "0]}")
    monkeypatch.setattr("egressgate.proxy.content.packages.index.MAX_ENTRIES", 2)
    with pytest.raises(ContentTooLarge, match="over 2 files"):
        Page("go", "v1.0.0\n" * 3)
