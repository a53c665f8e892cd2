"""The console's routes, and which clients they serve."""

import re

import httpx
import pytest
import typer
from dnslib import DNSRecord
from typer.testing import CliRunner

from egressgate.cli.access import console
from egressgate.proxy.audit.log import timestamp
from egressgate.proxy.common.errors import SetupError
from egressgate.proxy.policy.decision import Verdict
from egressgate.proxy.server.settings import Settings
from tests.lab import fleet
from tests.lab.company import Company
from tests.lab.process import policy_text, rule
from tests.lab.waiting import eventually

FIREFOX = "Mozilla/5.0 (X11; Linux x86_64; rv:140.0) Gecko/20100101 Firefox/140.0"
POWERSHELL = "Mozilla/5.0 (Windows NT 10.0; Microsoft Windows 10.0.22631; en-US) PowerShell/7.4.1"
ROUTES = ("activity", "traffic", "refused", "rules")


def read(proxy, route, token=None, **query):
    return proxy.admin(f"/api/v1/{route}", token or proxy.token, **query).json()


def counted(traffic):
    return {verdict: total for verdict in Verdict if (total := sum(bar[verdict] for bar in traffic["bars"]))}


@pytest.fixture
def with_decisions(prepare):
    """Starts a proxy whose log has these decisions, and waits until they are indexed."""

    def with_decisions(*decisions):
        usual = {"v": 1, "time": timestamp(), "event": "decision", "verdict": "allow", "reason": "default_deny"}
        usual |= {"host": "a.example", "port": 443}
        (proxy := prepare()).state.mkdir(0o700)
        fleet.write(proxy.log, (usual | each | {"seq": seq} for seq, each in enumerate(decisions, start=1)))
        proxy.start()
        eventually(lambda: read(proxy, "traffic")["covers"]["complete"])
        return proxy

    return with_decisions


@pytest.fixture
def company(prepare, web, cleanup):
    company = Company(prepare, web)
    for agent in ("ml-1", "ml-2", "ops-1", "ci-1"):
        company.get(agent, "model.example")
        company.get(agent, "wanted.example")
    company.get("ml-2", "a.store.example")
    company.get("web-1", "js.cdn.example")
    company.proxy.connect("nameless.example:443")
    for agent in ("ml-2", "ops-1"):
        cleanup.enter_context(company.proxy.tunnel("model.example", company.origin.port, company.login(agent)))
    return company


def test_programs_may_use_any_name_and_browsers_may_not(start):
    proxy = start(admin_host="One.example,two.example")
    url, login = f"http://127.0.0.1:{proxy.admin_port}", {"Authorization": f"Bearer {proxy.token}"}
    served, not_the_page, not_the_api, nothing = [200] * 3, [403, 200, 200], [200, 200, 403], [403] * 3
    cases = [
        ({"Host": "proxy:9128", "User-Agent": "Prometheus/3.5.0"}, not_the_page),
        ({"Host": "proxy.corp.example", "User-Agent": POWERSHELL}, not_the_page),
        ({"Host": "proxy.corp.example", "User-Agent": "node", "Sec-Fetch-Mode": "cors"}, not_the_page),
        ({"Host": "rebound.example", "User-Agent": FIREFOX}, nothing),
        ({"Host": "rebound.example", "Origin": "http://rebound.example"}, nothing),
        ({"Host": "rebound.example", "Sec-Fetch-Site": "same-origin"}, nothing),
        ({"Host": "127.0.0.1.rebound.example", "User-Agent": FIREFOX}, nothing),
        ({"Host": "sub.one.example", "User-Agent": FIREFOX}, nothing),
        ({"Host": "localhost:x", "User-Agent": FIREFOX}, nothing),
        ({"Host": "localhost:9128", "User-Agent": FIREFOX}, served),
        ({"Host": "[::1]:9128", "Origin": "http://[::1]:9128"}, served),
        ({"Host": "one.example", "Origin": "https://one.example"}, served),
        ({"Host": "two.example", "Sec-Fetch-Site": "same-origin"}, served),
        ({"Sec-Fetch-Site": "cross-site"}, not_the_api),
        ({"Sec-Fetch-Site": "same-site"}, not_the_api),
        ({"Origin": "http://127.0.0.1:1"}, not_the_api),
        ({"Origin": "null"}, not_the_api),
    ]
    with httpx.Client(base_url=url, headers=login | {"Connection": "close"}, trust_env=False) as client:
        for headers, expected in cases:
            statuses = [client.get(path, headers=headers).status_code for path in ("/", "/metrics", "/api/v1/policy")]
            assert statuses == expected, headers


@pytest.mark.parametrize("host", ["a.example:9128", "*.example"])
def test_an_admin_host_is_one_name(host):
    with pytest.raises(SetupError, match=r"--admin-host.*no port or wildcard"):
        Settings.read({"admin_host": host})


def test_the_routes_need_the_read_scope_and_explain_bad_input(start):
    proxy = start()
    approver = proxy.call("admins", name="approver", scopes=["approve"]).json()["token"]
    for route, bad in {"activity": "verdict", "traffic": "span", "refused": "limit", "rules": "order"}.items():
        statuses = [proxy.admin(f"/api/v1/{route}", token).status_code for token in (None, approver, proxy.token)]
        assert statuses == [401, 403, 200]
        assert f"Bad `{bad}`" in read(proxy, route, **{bad: "7s"})["error"]


def test_a_refused_lookup_has_a_rule_until_the_name_is_denied(namespace, start):
    proxy = start(dns_listen="127.0.0.1:0", direct="127.0.0.1")
    DNSRecord.question("direct.example").send("127.0.0.1", int(proxy.dns.rpartition(":")[2]), timeout=20)
    (entry,) = read(proxy, "refused")["refused"]
    assert (entry["reason"], entry["cause"], entry["suggestion"]) == ("direct_dns", "default_deny", '"direct.example"')
    assert entry["command"] == "egressgate allow direct.example"
    proxy.reload(policy_text(deny=["direct.example"]))
    (entry,) = read(proxy, "refused")["refused"]
    assert (entry["now"]["reason"], entry["suggestion"], entry["command"]) == ("explicit_deny", None, None)


def test_a_flood_is_counted_in_full(start):
    proxy = start(audit_refusal_burst=5)
    for _ in range(100):
        proxy.connect("flood.example:443")
    (entry,) = eventually(lambda: [entry for entry in read(proxy, "refused")["refused"] if entry["count"] == 100])
    assert entry["detail"].startswith("No rule allows it.")
    assert sum(bar["deny"] for bar in read(proxy, "traffic", span="1h")["bars"]) == 100


def test_a_flood_of_names_pushes_out_neither_the_commonest_nor_other_verdicts(with_decisions):
    flood = ({"verdict": "deny", "host": f"n{n}.example"} for n in range(10_000))
    proxy = with_decisions({"host": "api.example"}, *[{"verdict": "deny", "host": "often.example"}] * 3, *flood)
    assert [(row["host"], row["count"]) for row in read(proxy, "refused", limit=1)["refused"]] == [("often.example", 3)]
    assert len(read(proxy, "activity", limit=10_000)["records"]) == 1000
    assert [record["seq"] for record in read(proxy, "activity", q="api.example:443")["records"]] == [1]


def test_rules_are_searched_sorted_and_limited_by_the_proxy(start, web):
    origin = web()
    many = [f"host-{number}.example" for number in range(3000)]
    proxy = start([*many, rule("used.example", origin.port, purpose="Model provider")], ["evil.example"])
    for host in ("used.example", "used.example", "evil.example"):
        proxy.get(host, origin.port)
    page = read(proxy, "rules", limit=1_000_000)
    assert (page["matching"], len(page["rules"])) == (3002, 1000)
    use = [(row["kind"], row["host"], row["allowed"], row["refused"]) for row in page["rules"][:2]]
    assert use == [("allow", "used.example", 2, 0), ("deny", "evil.example", 0, 1)]
    assert [row["host"] for row in read(proxy, "rules", q="provider MODEL")["rules"]] == ["used.example"]
    assert read(proxy, "rules", order="least_used")["rules"][0]["host"] == "host-0.example"
    proxy.reload(policy_text(["new.example"]))
    assert [row["host"] for row in read(proxy, "rules")["rules"]] == ["new.example"]


def test_a_limited_token_learns_nothing_of_other_agents(company):
    proxy = company.proxy
    for scope in ("read:team=ml", "read:ml-*"):
        token = company.admin(scope)
        activity, traffic, refused, rules = answers = [read(proxy, route, token) for route in ROUTES]
        assert not [word for word in ("ops", "web-", "web/", "cdn", "ci-", "nameless") if word in str(answers)]
        assert {record["agent"] for record in activity["records"]} == {"ml-1", "ml-2"}
        assert counted(traffic) == {"allow": 4, "deny": 2}
        eventually(lambda token=token: read(proxy, "traffic", token)["open_connections"] == 1)
        assert [(row["host"], row["count"]) for row in refused["refused"]] == [("wanted.example", 2)]
        use = {row["id"]: row["allowed"] for row in rules["rules"]}
        assert use == {"ml/store": 1, "ml/hub": 0, "model": None, "git": None, "paste.example": None}
    assert read(proxy, "rules", token, q="ci-")["matching"] == 0
    for route in ROUTES:
        assert "Bad `team`" in read(proxy, route, token, team="ops")["error"]
        assert read(proxy, route, token, team="ops") == read(proxy, route, token, team="absent")

    one = company.admin("read:ml-1")
    assert [(row["agent"], row["count"]) for row in read(proxy, "refused", one, team="ml")["refused"]] == [("ml-1", 1)]
    assert {row["allowed"] for row in read(proxy, "rules", one)["rules"]} == {None}

    tokens = [company.admin(scope) for scope in ("read:a*", "read:team=ml")]  # "anonymous" matches no pattern.
    proxy.reload(policy_text(["model.example"]))  # The team is gone.
    for token in tokens:
        activity, traffic, refused, rules = (read(proxy, route, token) for route in ROUTES)
        assert (activity["records"], counted(traffic), refused["refused"]) == ([], {}, [])
    assert rules["rules"] == []


def test_no_other_route_that_the_page_calls_tells_of_another_team(company, cleanup):
    proxy = company.proxy
    proxy.call("halts", agent="ops-2", host="cdn.example")
    cleanup.enter_context(proxy.dial()).sendall(company.request("ops-1", "deploy.example"))
    proxy.waiting()
    (proxy.folder / "ops.yaml").write_text("egress: {alow: []}")
    eventually(lambda: "alow" in str(read(proxy, "policy")) and "alow" in str(read(proxy, "records")))
    token = company.admin("read:team=ml", "approve:team=ml", "halt:team=ml")

    def foreign_words(route, token):
        text = proxy.admin(f"/api/v1/{route}", token).raise_for_status().text.replace(str(proxy.folder), "")
        return re.findall(r"\bops\b|\bweb\b|cdn|\bci-1|nameless|deploy|alow", text)

    for route in ("policy", "halts", "approvals", "records", "records/summary", "records/export"):
        assert foreign_words(route, proxy.token), route
        assert foreign_words(route, token) == [], route
    assert {row["agent"] for row in read(proxy, "records/summary", token)["agents"]} == {"ml-1", "ml-2"}
    assert read(proxy, "records", token, team="ops")["records"] == []


def test_the_routes_narrow_to_a_team_and_name_its_file(company):
    proxy = company.proxy
    assert {record["agent"] for record in read(proxy, "activity", team="ops")["records"]} == {"ops-1"}
    assert counted(read(proxy, "traffic", team="ops")) == {"allow": 2, "deny": 1}
    wanted = [row for row in read(proxy, "refused")["refused"] if row["host"] == "wanted.example"]
    ml, ops = (str(proxy.folder / name) for name in ("ml.yaml", "ops.yaml"))
    assert {row["team"]: (row["count"], row["file"]) for row in wanted} == {
        "ml": (2, ml),
        "ops": (1, ops),
        None: (1, None),
    }
    assert [row["team"] for row in read(proxy, "refused", team="ops")["refused"]] == ["ops"]
    rules = {row["id"]: row for row in read(proxy, "rules", team="web")["rules"]}
    assert rules.keys() == {"model", "web/cdn", "paste.example"}
    shown = [rules["web/cdn"][field] for field in ("team", "owner", "hosts", "allowed")]
    assert shown == ["web", "#web-team", ["js.cdn.example", "css.cdn.example"], 1]


def test_rules_that_share_an_id_are_listed_apart_and_counted_together(start, web):
    origin = web()
    proxy = start([rule("api.example", origin.port, agents=[pattern]) for pattern in ("a-*", "b-*")])
    proxy.get("api.example", origin.port, "/", proxy.login("b-1"))

    def listed(token=None):
        return [(row["agents"], row["allowed"], row["shares_id"]) for row in read(proxy, "rules", token)["rules"]]

    assert listed() == [([["a-*"]], 1, True), ([["b-*"]], 1, True)]
    assert listed(proxy.call("admins", name="a", scopes=["read:a-*"]).json()["token"]) == [([["a-*"]], None, False)]


def test_a_busy_team_does_not_push_out_a_quiet_ones_decisions(with_decisions):
    proxy = with_decisions(*({"agent": f"{team}-1"} for team in ["quiet", *["busy"] * 2000, "quiet"]))
    token = proxy.call("admins", name="quiet", scopes=["read:quiet-*"]).json()["token"]
    assert [record["seq"] for record in read(proxy, "activity", token)["records"]] == [2002, 1]


def test_the_command_prints_or_opens_the_link(start, tmp_path, monkeypatch):
    (token_file := tmp_path / "token").write_text("a+token&with#odd%characters")
    proxy, app, opened = start(admin_token_file=token_file), typer.Typer(), []
    app.command()(console)
    monkeypatch.setattr("webbrowser.open", lambda link: opened.append(link) or True)
    link = f"http://127.0.0.1:{proxy.admin_port}/#token=a%2Btoken%26with%23odd%25characters"
    flags = [f"--state-dir={proxy.state}", f"--admin-token-file={token_file}"]
    assert CliRunner().invoke(app, flags).stdout == f"{link}\n"
    page = proxy.state / "console.html"
    assert (CliRunner().invoke(app, [*flags, "--open"]).stdout, opened) == ("", [page.as_uri()])
    assert (link in page.read_text(), page.stat().st_mode & 0o077) == (True, 0)
    token_file.write_text("not-the-right-token")
    assert "does not accept the token" in str(CliRunner().invoke(app, flags).exception)
