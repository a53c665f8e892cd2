"""The `packages` rule on live traffic: downloads, the proxy's own look-ups, and the index as a client sees it."""

import gzip
import json
import socket
import struct
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from urllib.parse import urlsplit

import pytest

from egressgate.cli.foreground import traffic_lines
from egressgate.proxy.common.units import format_time
from tests.behaviour.test_sandbox_traffic import sandbox_of
from tests.behaviour.test_upstream import corporate
from tests.lab import advisories, wire
from tests.lab.endpoints import HOST, Server, endpoint, inspected
from tests.lab.origins import server_context
from tests.lab.process import policy_text, rule
from tests.lab.registries import ABBREVIATED, DAY, FILES, HOUR, INDEX, PYPI_JSON, Answer, Cargo, Go, Npm, PyPI
from tests.lab.waiting import PATIENCE, eventually

KEY = "a-secret-for-the-mirror"
LOGIN = f"Bearer {KEY}"


@pytest.fixture
def start_with(prepare):
    """Start a proxy that has the secret `key`, and these records in the list `malware.json`."""

    def start_with(allow, *records, **settings):
        proxy = prepare(allow, **settings)
        (proxy.folder / "malware.json").write_text(json.dumps(records))
        (proxy.folder / "secrets.yaml").write_text("secrets: {key: {env: KEY}}")
        proxy.environment["KEY"], proxy.settings["secrets"] = KEY, proxy.folder / "secrets.yaml"
        return proxy.start()

    return start_with


def outcome(reply):
    return reply.status_code, reply.headers.get("proxy-status", "").rpartition(" ")[2].strip('"') or None


def two_releases(registry, name="sample"):
    return registry.add(name, "1.0.0"), registry.add(name, "2.0.0", age=HOUR)


def paths(registry):
    return [seen.path for seen in registry.requests]


def hold_pages(registry):
    """Make the registry answer for no page until the event is set."""
    go, document = threading.Event(), registry.document
    registry.document = lambda *arguments: go.wait(PATIENCE) and document(*arguments)
    return go


def redirect(url, status=302):
    return Answer(status=status, headers={"Location": url})


# Downloads.


@pytest.mark.parametrize(("kind", "flavour"), [(PyPI, "serve"), (Npm, "serve"), (Cargo, "serve"), (PyPI, "mitmdump")])
def test_a_file_that_a_lock_file_names_is_judged_by_a_date_that_is_fetched_once(registry, start, client, kind):
    mirror = registry(kind, files_host=FILES, prefix="/mirror")
    old, new = two_releases(mirror)
    proxy = start([mirror.rule(min_age="3d")])
    http = client(proxy, proxy.login("builder"))
    refusal = http.get(new.url)
    assert outcome(refusal) == (403, "package_too_new")
    texts = [refusal.reason_phrase, refusal.json()["error"] if kind is Npm else refusal.text]
    for text in texts + ([refusal.headers["npm-notice"]] if kind is Npm else []):
        assert all(each in text for each in ("sample@2.0.0", "package_too_new", format_time(new.published + 3 * DAY)))
    assert [outcome(http.request(method, new.url)) for method in ("GET", "HEAD")] == [(403, "package_too_new")] * 2
    assert http.get(old.url).content == old.data
    assert (mirror.downloads, len(mirror.requests)) == ([old], 2)

    lookup = proxy.record(via="lookup", method="GET")
    assert (lookup["agent"], lookup["host"], lookup["operation"]) == ("builder", INDEX, "package:sample")
    assert proxy.metric("egress_decisions_total", verdict="deny", reason="package_too_new") == 3
    assert not any("sample" in str(sample.labels) for sample in proxy.samples())


def test_each_file_has_its_own_date_and_so_has_its_metadata(registry, start, client):
    pypi = registry(PyPI)
    old, added = pypi.add("sample", "1.0.0"), pypi.add("sample", "1.0.0", age=HOUR, tag="cp313-abi3-linux_x86_64")
    http = client(start([pypi.rule(min_age="3d")]))
    assert [http.get(url).status_code for url in (added.url, added.url + ".metadata", old.url)] == [403, 403, 200]
    assert pypi.downloads == [old]


def test_a_refused_name_never_reaches_the_registry(registry, start_with, client, dns):
    npm = registry(Npm)
    files = [npm.add(name, "1.0.0") for name in ("unlisted", "ok-denied", "ok-pinned", "ok-evil", "ok-hacked")]
    keys = {"names": ["ok-*"], "deny": ["ok-denied", "ok-pinned@1.0.0"], "advisories": ["malware.json"]}
    listed = advisories.record("ok-evil"), advisories.record("ok-hacked", "1.0.0")
    http = client(start_with([npm.rule(min_age="3d", **keys)], *listed))
    reasons = ["package_not_allowed"] * 3 + ["package_malicious"] * 2
    assert [outcome(http.get(file.url)) for file in files] == [(403, reason) for reason in reasons]
    for name in ("unlisted", "ok-denied", "ok-evil"):
        assert http.get(npm.index + name).status_code == 403
    for method, path in [("PUT", "ok-new"), ("GET", "-/whoami"), ("GET", "blobs/12/34"), ("GET", "ok-a?b=c")]:
        assert outcome(http.request(method, npm.index + path)) == (403, "request_not_allowed")
    assert outcome(http.post(f"{npm.index}-/npm/v1/security/audits", json={})) == (403, "request_not_allowed")
    assert (npm.connections, dns.questions) == (0, [])


def test_a_list_that_cannot_be_read_refuses_pages_and_files(registry, start_with, client):
    npm = registry(Npm)
    file, proxy = npm.add("sample", "1.0.0"), start_with([npm.rule()])
    (proxy.folder / "malware.json").write_text("{")
    proxy.reload(policy_text([npm.rule(advisories=["malware.json"])]))
    for url in (file.url, f"{npm.index}sample"):
        assert outcome(client(proxy).get(url)) == (503, "advisories_unavailable")
    assert npm.connections == 0


def test_a_file_that_its_page_lacks_causes_one_fresh_look_at_a_bounded_rate(registry, start, client):
    npm = registry(Npm)
    old = npm.add("sample", "1.0.0")
    prelude = "from egressgate.proxy.http import indexes; indexes._LOOK_AGAIN = 1"
    http = client(start([npm.rule(min_age="3d")], prelude=prelude))
    began = time.monotonic()
    assert http.get(old.url).status_code == 200
    synced = npm.add("sample", "1.0.1")
    for url in [old.url.replace("1.0.0", f"3.0.{number}") for number in range(5)] + [
        old.url.replace("sample", "x")
    ] * 5:
        assert "does not list this file" in http.get(url).text
    eventually(lambda: http.get(synced.url).status_code == 200)
    looks = [paths(npm).count(page) for page in ("/sample", "/x")]
    assert looks[0] >= 2
    assert max(looks) <= 1 + (time.monotonic() - began)
    assert npm.downloads == [old, synced]


def test_a_file_outside_the_repository_passes_only_if_the_index_lists_it(registry, start, client):
    npm = registry(Npm, prefix="/ours")
    file = npm.add("sample", "1.0.0")
    proxy, theirs = start([npm.rule()]), file.url.replace("/ours", "/theirs")
    assert (outcome(client(proxy).get(theirs)), paths(npm)) == ((403, "package_not_allowed"), ["/ours/sample"])
    proxy.reload(policy_text([npm.rule()], mode="report"))
    assert outcome(client(proxy).get(theirs)) == (404, None)
    assert proxy.record(verdict="would_deny")["reason"] == "package_not_allowed"


def test_a_mirrors_credential_fetches_no_crate_of_another_repository(registry, start_with, client):
    cargo = registry(Cargo, login=LOGIN, dates=False)
    ours, private = cargo.add("sample", "1.0.0"), cargo.add("private", "1.0.0")
    cargo.overrides[f"/ours{cargo.page_of('sample')}"] = cargo.document(cargo.page_of("sample"), "*/*")
    http = client(start_with([cargo.rule(index=f"{cargo.url}/ours/index/") | {"credential": {"secret": "key"}}]))
    assert [outcome(http.get(file.url)) for file in (private, ours)] == [(403, "package_not_allowed"), (200, None)]
    assert cargo.downloads == [ours]


def test_a_credential_goes_to_the_index_and_not_to_its_files(registry, start_with, client):
    npm = registry(Npm, files_host=FILES)
    file = npm.add("sample", "1.0.0")
    http = client(start_with([npm.rule(min_age="3d") | {"credential": {"secret": "key"}}]))
    assert http.get(file.url).content == file.data
    assert [seen.headers["Authorization"] for seen in npm.requests] == [LOGIN, None]


def test_a_download_follows_the_registrys_redirect_to_an_address_that_names_no_package(registry, start, client):
    npm = registry(Npm, files_host=FILES, redirects=True)
    old, new = two_releases(npm)
    other, blob = npm.add("sample", "1.1.0"), f"{npm.url_on(FILES)}/blobs/12ab?signature=a%2Fb"
    npm.overrides |= {old.path: redirect(blob), "/blobs/12ab": Answer(old.data)}
    npm.overrides[other.path] = redirect(f"{npm.url_on(FILES)}{new.path}?signature=1")
    proxy = start([npm.rule(min_age="3d")])
    http, stranger = client(proxy, proxy.login("one")), client(proxy, proxy.login("two"))
    assert outcome(http.get(blob)) == (403, "request_not_allowed")
    reply = http.get(old.url, follow_redirects=True, headers={"X-Forwarded-Prefix": "/other"})
    assert (reply.content, any("X-Forwarded-Prefix" in seen.headers for seen in npm.requests)) == (old.data, False)
    assert proxy.record(host=FILES, verdict="allow", method="GET")["operation"] == "package:sample@1.0.0"
    assert [http.get(blob.replace(*change)).status_code for change in [("=", "%3D"), ("a%2F", "%61%2f")]] == [403, 200]
    assert (stranger.get(blob).status_code, http.get(other.url, follow_redirects=True).status_code) == (403, 403)
    proxy.reload(policy_text([npm.rule(deny=["sample@1.0.0"])]))
    assert outcome(client(proxy, proxy.login("one")).get(blob)) == (403, "package_not_allowed")
    assert (paths(npm).count("/blobs/12ab?signature=a%2Fb"), npm.downloads) == (1, [])


@pytest.mark.parametrize("first", [PyPI, Npm])
def test_two_registries_redirect_to_one_host_of_files(registry, start, client, first):
    npm = registry(Npm, files_host=FILES, redirects=True)
    (old, new), store = two_releases(npm), npm.url_on(FILES)
    npm.overrides |= {"/sample": redirect(f"{store}/blobs/1"), "/blobs/1": npm.document("/sample", "*/*")}
    npm.overrides |= {old.path: redirect(f"{store}/blobs/2"), "/blobs/2": Answer(old.data)}
    other = npm.rule(ecosystem=first.ecosystem, index="https://other.test/") | {"id": "other", "hosts": [FILES]}
    proxy = start([other, npm.rule(min_age="3d") | {"id": "ours"}])
    http = client(proxy, proxy.login("one"))
    assert http.get(old.url, follow_redirects=True).content == old.data
    assert proxy.record(operation="package:sample@1.0.0", host=FILES)["rule"] == "ours"
    npm.forget()
    assert outcome(http.get(new.url)) == (403, "package_too_new")
    assert outcome(client(proxy, proxy.login("two")).get(f"{store}/blobs/2")) == (403, "request_not_allowed")
    assert npm.requests == []


def test_a_tarball_of_npms_does_not_pass_as_an_sdist(registry, start, client):
    npm = registry(Npm, files_host=FILES)
    old, new = two_releases(npm)
    python = npm.rule(ecosystem="pypi", index="https://other.test/simple/") | {"id": "python", "hosts": [FILES]}
    http = client(start([python, npm.rule(min_age="3d")]))
    assert [outcome(http.get(file.url)) for file in (new, old)] == [(403, "package_too_new"), (200, None)]
    assert npm.downloads == [old]


def test_a_user_agent_carries_no_text_into_a_registrys_public_statistics(registry, start, client):
    pypi = registry(PyPI)
    file, http = pypi.add("sample", "1.0.0"), client(start([pypi.rule()]))
    for agent in ('pip/25.0.1 {"distro":{"name":"private"}}', "private"):
        assert http.get(file.url, headers={"User-Agent": agent}).content == file.data
    assert [seen.headers["User-Agent"][:11] for seen in pypi.requests] == ["pip/25.0.1", "egressgate/"]


# Look-ups.


def test_look_ups_share_connections_and_a_page_and_leave_nothing_open(registry, start, client):
    npm = registry(Npm, files_host=FILES)
    files = [npm.add(f"package-{number}", "1.0.0") for number in range(20)]
    versions = [npm.add("sample", f"1.0.{number}") for number in range(8)]
    proxy = start([npm.rule(min_age="3d")])
    with closing(http := client(proxy)), ThreadPoolExecutor(8) as pool:
        assert {http.get(file.url).status_code for file in files} == {200}
        assert npm.connections == 2
        go = hold_pages(npm)
        replies = pool.map(http.get, [file.url for file in versions])
        eventually(lambda: proxy.metric("egress_open_connections") == 8 + 1)
        go.set()
        assert ({reply.status_code for reply in replies}, paths(npm).count("/sample")) == ({200}, 1)
    eventually(lambda: npm.finished == npm.connections)
    eventually(lambda: proxy.metric("egress_open_connections") == proxy.metric("egress_held_bytes") == 0)


def test_look_ups_share_one_connection_to_a_registry_that_speaks_http2(registry, start, client, cleanup):
    npm = registry(Npm)
    files = [file for name in ("first", "second", "third") for file in two_releases(npm, name)]

    def answer(origin):
        origin.until()
        origin.head([(":status", "200")])
        origin.data(npm.read(INDEX, origin.got.headers[":path"], "*/*").body)
        origin.end()

    index = cleanup.enter_context(closing(Server("2", answer)))
    keys = {"packages": {"ecosystem": "npm", "index": f"https://{HOST}:{index.port}/", "min_age": "3d"}}
    http = client(start([inspected(index, **keys), npm.plain_rule() | keys]))
    assert [http.get(file.url).status_code for file in files] == [200, 403] * 3
    assert (index.connections, npm.downloads) == (1, files[::2])


def test_an_agent_whose_look_up_stalls_holds_up_no_other_for_long(registry, start, client):
    npm, go = registry(Npm), threading.Event()
    file, document = npm.add("sample", "1.0.0"), npm.document
    npm.document = lambda *arguments: (len(npm.requests) > 1 or go.wait(PATIENCE)) and document(*arguments)
    prelude = "from egressgate.proxy.http.filters import packages; packages._TIMEOUT = 0.2"
    proxy = start([npm.rule(min_age="3d")], prelude=prelude)
    with ThreadPoolExecutor() as pool:
        stalled = pool.submit(client(proxy, proxy.login("one")).get, file.url)
        eventually(lambda: npm.requests)
        assert (client(proxy, proxy.login("two")).get(file.url).status_code, stalled.done()) == (200, False)
        go.set()
        assert stalled.result().status_code == 200


def test_the_dates_that_were_used_longest_ago_make_room(registry, start, client):
    npm = registry(Npm)
    files = {name: npm.add(name, "1.0.0") for name in "abc"}
    prelude = "from egressgate.proxy.http import indexes; indexes._ROOM_FOR_DATES = 3000"  # For two pages.
    http = client(start([npm.rule(min_age="3d")], prelude=prelude))
    assert {http.get(files[name].url).status_code for name in "abacab"} == {200}
    assert [path for path in paths(npm) if len(path) == 2] == ["/a", "/b", "/c", "/b"]


def test_a_look_up_survives_a_connection_that_the_registry_has_just_dropped(registry, start, client):
    npm = registry(Npm, files_host=FILES)
    first, second, document = npm.add("first", "1.0.0"), npm.add("second", "1.0.0"), npm.document

    def drop_once(*_):
        npm.document = document
        raise ConnectionError

    http = client(start([npm.rule(min_age="3d")]))
    assert http.get(first.url).status_code == 200
    npm.document = drop_once
    assert (http.get(second.url).status_code, paths(npm).count("/second")) == (200, 2)


def test_a_halt_a_deny_and_an_address_check_hold_for_a_look_up(registry, start, client, dns):
    pypi = registry(PyPI, files_host=FILES)
    file, other = pypi.add("sample", "1.0.0"), pypi.add("other", "1.0.0")
    proxy = start([pypi.rule(min_age="3d")], [{"host": INDEX, "agents": ["barred"]}])
    http = client(proxy, proxy.login("builder"))
    assert http.get(file.url).status_code == 200
    assert outcome(client(proxy, proxy.login("barred")).get(file.url)) == (403, "explicit_deny")  # Though it is kept.

    go = hold_pages(pypi)
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(http.get, other.url)
        eventually(lambda: pypi.asked_about("other"))
        proxy.call("halts", host=INDEX)
        assert outcome(reply.result()) == (403, "halted")
    go.set()
    assert outcome(http.get(file.url)) == (403, "halted")

    dns.answers[INDEX] = ["127.0.0.9"]
    private = pypi.rule(min_age="3d") | {"resolves_to": ["127.0.0.1/32"]}
    assert outcome(client(start([private])).get(file.url)) == (403, "private_address")
    assert (pypi.downloads, len(pypi.requests)) == ([file], 3)


def test_a_look_up_waits_for_approval_and_ends_when_its_client_leaves(registry, start, client):
    npm = registry(Npm, tls=None)
    file = npm.add("sample", "1.0.0")
    proxy = start([npm.rule(min_age="3d") | {"approval": "required"}])
    with proxy.dial() as sock:
        sock.sendall(wire.request(file.url, urlsplit(file.url).netloc))
        proxy.waiting()
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    proxy.waiting(0)
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(client(proxy).get, file.url)
        for seen, operation in enumerate(("package:sample", "package:sample@1.0.0")):
            (entry,) = eventually(lambda: [each for each in proxy.waiting() if each["operation"] == operation])  # noqa: B023
            assert len(npm.requests) == seen
            proxy.call(f"approvals/{entry['id']}/approve")
        assert reply.result().content == file.data


@pytest.mark.parametrize("options", [{}, {"tls": None}], ids=["https", "http"])
def test_a_look_up_goes_through_the_upstream_proxy(registry, start, client, tcp, dns, options):
    npm, heads = registry(Npm, **options), []
    _, new = two_releases(npm)
    proxy = start([npm.rule(min_age="3d")], upstream=f"http://corp.test:{tcp(corporate(heads)).port}")
    npm.overrides[f"{npm.url}/sample"] = npm.document("/sample", "*/*")
    assert "will be old enough" in client(proxy).get(new.url).text
    assert ([head.split()[0] for head in heads], dns.names) == ([b"GET" if options else b"CONNECT"], {"corp.test"})


def test_a_look_up_follows_a_redirect_only_within_the_rule(registry, start, client, web):
    npm, elsewhere = registry(Npm, files_host=FILES), web(tls=server_context("elsewhere.test"))
    moved, away, plain, looping = (npm.add(name, "1.0.0") for name in ("moved", "away", "plain", "looping"))
    npm.overrides |= {
        "/moved": redirect(f"{npm.url_on(FILES)}/pages/1?signature=2"),
        "/pages/1": npm.document("/moved", "*/*"),
        "/away": redirect(f"https://elsewhere.test:{elsewhere.port}/away"),
        "/plain": redirect(f"http://{INDEX}:{npm.port}/moved"),
        "/looping": redirect("/looping", 301),
    }
    http = client(start([npm.rule(min_age="3d"), rule("elsewhere.test", elsewhere.port)]))
    assert http.get(moved.url).status_code == 200
    assert "It redirects to https://elsewhere.test" in http.get(away.url).text
    assert f"It redirects to http://{INDEX}" in http.get(plain.url).text
    assert outcome(http.get(looping.url)) == (403, "package_too_new")
    npm.overrides["/looping"] = Answer(status=500)
    assert outcome(http.get(looping.url)) == (502, "origin_error")  # So a client tries again.
    assert (elsewhere.connections, npm.downloads) == (0, [moved])


def test_what_a_credential_fetched_is_not_for_agents_without_it(registry, start_with, client):
    npm = registry(Npm, login=LOGIN)
    old, new = two_releases(npm)
    ours = npm.rule(min_age="3d") | {"id": "ours", "agents": ["insider*"], "credential": {"secret": "key"}}
    proxy = start_with([ours, npm.rule(min_age="3d") | {"id": "theirs", "agents": ["outsider"]}])
    for agent in ("insider-1", "insider-2"):
        assert client(proxy, proxy.login(agent)).get(old.url).status_code == 200
    assert paths(npm).count("/sample") == 1
    refusal = client(proxy, proxy.login("outsider")).get(new.url)
    assert outcome(refusal) == (403, "package_too_new")
    assert ("give the rule a `credential`" in refusal.text, "old enough" in refusal.text) == (True, False)
    assert KEY not in proxy.stop_and_read()


def test_a_sandbox_cannot_shape_a_page_whose_dates_are_kept(registry, start, client):
    npm = registry(Npm)
    _, new = two_releases(npm)
    http, forged = client(start([npm.rule(min_age="3d")])), npm.document("/sample", "*/*")
    forged = json.loads(forged.body) | {"time": dict.fromkeys(("1.0.0", "2.0.0"), "2020-01-01T00:00:00Z")}
    npm.overrides["/sample"] = Answer(json.dumps(forged).encode())  # As the sandbox's own account might be told.
    page = http.get(f"{npm.index}sample", headers={"Authorization": "Bearer own", "Cookie": "a=b", "X-Repository": "b"})
    assert "2.0.0" in page.json()["versions"]
    assert set(npm.requests[0].headers) == {"Host", "User-Agent", "Accept", "Accept-Encoding", "Authorization"}
    npm.overrides.clear()
    assert (outcome(http.get(new.url)), npm.downloads) == ((403, "package_too_new"), [])


# The index.


@pytest.mark.parametrize("version", ["1.1", "2"])
def test_no_cache_and_no_range_gets_round_the_filter(registry, start, version):
    npm = registry(Npm, one_etag=True)
    old, _ = two_releases(npm)
    proxy, real = start([npm.rule(min_age="3d")]), npm.document("/sample", "*/*")
    alpn = ["h2" if version == "2" else "http/1.1"]
    with closing(endpoint(proxy.tls(INDEX, npm.port, inspected=True, alpn=alpn), version)) as http:

        def ask(path, *fields, method="GET"):
            http.begin()
            http.head([(":method", method), (":path", path), (":authority", INDEX), *fields], end=True)
            return http.until()

        for field in [
            ("if-none-match", real.etag),
            ("if-modified-since", real.headers["Last-Modified"]),
            ("range", "bytes=0-10"),
            ("accept-encoding", "gzip"),
            ("accept", ABBREVIATED),
        ]:
            reply = ask("/sample", field)
            page = json.loads(reply.body)
            assert (reply.status, list(page["versions"]), page["dist-tags"]) == (200, ["1.0.0"], {"latest": "1.0.0"})
            assert reply.headers.keys() == {":status", "content-type", "content-length", "cache-control"}
            assert reply.headers["cache-control"] == "no-cache"
        head = ask("/sample", ("accept", ABBREVIATED), method="HEAD")
        assert (head.headers, head.body) == (reply.headers, b"")
        assert (ask("/missing", method="HEAD").status, ask("/missing").status) == (404, 404)
        assert json.loads(ask("/sample/latest").body)["version"] == "1.0.0"
        npm.forget()
        assert (ask(old.path).status, paths(npm)) == (200, [old.path])  # The page gave its date.


def test_a_version_appears_once_it_is_old_enough(registry, start, client):
    pypi = registry(PyPI)
    http = client(start([pypi.rule(min_age="3d")]))
    file, url = pypi.add("sample", "1.0.0", age=3 * DAY - 1.5), f"{pypi.index}sample/"
    assert (file.filename in http.get(url).text, http.get(file.url).status_code) == (False, 403)
    eventually(lambda: file.filename in http.get(url).text)
    assert http.get(file.url).status_code == 200


def test_a_page_with_nothing_to_hide_is_left_alone(registry, start_with, client):
    npm = registry(Npm)
    _, own = two_releases(npm, "acme-tools")
    keys = {"min_age_except": ["acme-*"], "deny": ["other@1.0.0"], "advisories": ["malware.json"]}
    http = client(start_with([npm.rule(min_age="3d", **keys)], advisories.record("other", "2.0.0")))
    assert (http.get(own.url).status_code, paths(npm)) == (200, [own.path])
    etag = http.get(f"{npm.index}acme-tools").headers["etag"]
    assert http.get(f"{npm.index}acme-tools", headers={"If-None-Match": etag}).status_code == 304


def test_a_mirror_with_no_dates_works_without_min_age_and_says_so_with_it(registry, start, client):
    pypi = registry(PyPI, dates=False, speaks_json=False)
    (old, new), url = two_releases(pypi), f"{pypi.index}sample/"
    proxy = start([pypi.rule(deny=["sample@2.0.0"])])
    page = client(proxy).get(url).text
    assert (old.filename in page, new.filename in page, client(proxy).get(old.url).status_code) == (True, False, 200)
    proxy.reload(policy_text([pypi.rule(min_age="3d")]))
    for refusal in map(client(proxy).get, (url, old.url)):
        assert (outcome(refusal), "remove `min_age`" in refusal.reason_phrase) == ((403, "package_too_new"), True)
    assert pypi.downloads == [old]
    proxy.reload(policy_text([pypi.rule(min_age="3d", min_age_except=["sample@1.0.0"])]))
    assert client(proxy).get(url).text == page


def test_a_page_that_cannot_be_read_lets_nothing_pass(registry, start, client):
    npm = registry(Npm)
    broken, huge, large = (npm.add(name, "1.0.0") for name in ("broken", "huge", "large"))
    large.extra["padding"] = "x" * 2**21
    npm.overrides["/broken"], npm.overrides["/huge"] = Answer(b'{"versions": '), Answer()
    npm.overrides["/huge"].gzipped = gzip.compress(b" " * 2**20) * 5
    prelude = "from egressgate.proxy.http.filters import packages; packages.MAX_INDEX = 2**22"
    proxy = start([npm.rule(min_age="3d")], max_body="1MiB", prelude=prelude)
    http = client(proxy)
    for file, expected in [
        (broken, (400, "content_unreadable")),
        (huge, (413, "body_too_large")),
        (large, (200, None)),
    ]:
        assert [outcome(http.get(url)) for url in (file.url, npm.index + file.name)] == [expected] * 2
    assert ("over 4 MiB, the limit for a" in http.get(huge.url).text, npm.downloads) == (True, [large])
    eventually(lambda: proxy.metric("egress_held_bytes") == 0)


def test_go_gets_a_shorter_list_and_plain_text(registry, start, client):
    go = registry(Go)
    _, bad = go.add("code.test/Sample", "v1.0.0"), go.add("code.test/Sample", "v1.1.0")
    http, module = client(start([go.rule(deny=["code.test/Sample@v1.1.0"])])), f"{go.index}code.test/!sample"
    assert (http.get(f"{module}/@v/list").text, http.get(f"{module}/@v/v1.1.0.mod").status_code) == ("v1.0.0\n", 200)
    for refusal in map(http.get, (bad.url, f"{module}/@latest")):
        assert (refusal.status_code, refusal.headers["content-type"]) == (403, "text/plain; charset=utf-8")
        assert "code.test/Sample@v1.1.0" in refusal.text
    assert go.downloads == []


def test_report_mode_hides_nothing_and_records_what_it_would_refuse(registry, start, client):
    pypi = registry(PyPI)
    (_, new), lost = two_releases(pypi), pypi.add("lost", "1.0.0")
    pypi.overrides["/simple/lost/"] = Answer(status=500)
    proxy = start(text=policy_text([pypi.rule(min_age="3d")], mode="report"))
    http = client(proxy)
    assert new.filename in http.get(f"{pypi.index}sample/", headers={"Accept": PYPI_JSON}).text
    assert [http.get(file.url).content for file in (new, lost)] == [new.data, lost.data]
    reported = [(each["reason"], each["operation"]) for each in proxy.records(verdict="would_deny")]
    assert reported == [("package_too_new", "package:sample@2.0.0"), ("package_too_new", "package:lost@1.0.0")]


def test_the_summary_of_a_run_names_the_hidden_versions(registry, start_with, client):
    npm = registry(Npm)
    two_releases(npm), two_releases(npm, "hacked")
    for number in range(8, 13):
        npm.add("busy", f"1.{number}.0", age=HOUR)
    proxy = start_with([npm.rule(min_age="3d", advisories=["malware.json"])], advisories.record("hacked", "2.0.0"))
    (login, log), (_, other) = sandbox_of(proxy), sandbox_of(proxy)
    for name in ("sample", "hacked", "busy"):
        assert client(proxy, login).get(npm.index + name).status_code == 200
    assert proxy.record("request", operation="package:sample")["hidden"] == {"sample@2.0.0": "package_too_new"}
    proxy.record("request", operation="package:busy")
    assert list(traffic_lines(log.traffic())) == [
        "egressgate: hid package versions that are too new: busy@1.12.0, busy@1.11.0, busy@1.10.0, sample@2.0.0.",
        "egressgate: hid package versions that are listed as malicious: hacked@2.0.0.",
        f"egressgate: reached {INDEX}.",
    ]
    assert other.traffic().hidden == {}
