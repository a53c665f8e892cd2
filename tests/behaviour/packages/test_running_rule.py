"""A `packages` rule on a running proxy: reloads, a mirror of two registries, the console, and `learn` from its log."""

import httpx
import pytest

from tests.lab.process import policy_text
from tests.lab.registries import DAY, Npm


def test_a_download_is_cut_only_if_the_new_rule_refuses_it(registry, start, client):
    npm = registry(Npm)
    file = npm.add("sample", "1.0.0", age=4 * DAY)
    file.data = bytes(64 * 2**20)  # More than the sockets hold.
    proxy = start([npm.rule(min_age="3d")])
    with client(proxy).stream("GET", file.url) as reply:
        proxy.reload(policy_text([npm.rule(min_age="95h", deny=["other"])]))
        assert len(reply.read()) == len(file.data)
    with client(proxy).stream("GET", file.url) as reply:
        proxy.reload(policy_text([npm.rule(min_age="5d")]))
        with pytest.raises(httpx.TransportError):
            reply.read()
    assert proxy.record("request", reason="revoked")["operation"] == "package:sample@1.0.0"


def test_the_console_and_learn_know_the_rule(registry, start, client):
    npm = registry(Npm)
    listed, unlisted = npm.add("sample", "1.0.0"), npm.add("@acme/other", "1.0.0")
    proxy = start([npm.rule(names=["sample"], min_age="3d")])
    assert [client(proxy).get(each.url).status_code for each in (listed, unlisted)] == [200, 403]
    (row,) = proxy.admin("/api/v1/rules", proxy.token).json()["rules"]
    assert (row["terms"], row["refused"]) == (["packages", "min_age", "inspect"], 1)
    proxy.record(reason="package_not_allowed")
    draft = proxy.cli("learn", proxy.log, "--policy", proxy.policy).stdout
    assert '#   names:\n#     - "@acme/other"\n#     - "sample"\n' in draft


def test_a_mirrors_second_registry_is_judged_by_its_own_rule(registry, start, client):
    npm = registry(Npm, prefix="/npm")
    old, new = npm.add("sample", "1.0.0"), npm.add("sample", "2.0.0", age=DAY)
    other = npm.rule(ecosystem="pypi", index=npm.url.removesuffix("/npm") + "/simple/") | {"id": "python"}
    http = client(start([other, npm.rule(min_age="3d")]))
    assert [http.get(each.url).status_code for each in (old, new)] == [200, 403]
    assert npm.downloads == [old]
