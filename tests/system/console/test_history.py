"""Investigating and acting from the console, in Chromium, against a real proxy."""

import csv
import json
import re
import shlex
from datetime import UTC, datetime
from urllib.parse import parse_qsl

import pytest
from playwright.sync_api import expect

from egressgate.proxy.audit.log import timestamp
from tests.lab import fleet, wire
from tests.lab.waiting import eventually
from tests.system.console.conftest import go

pytestmark = pytest.mark.xdist_group("console")

MARKUP = "=<img/src=x/onerror=alert(1)>"


def indexed(proxy):
    """Wait until every connection has closed, and a search finds the log's last record."""

    def has_all():
        is_idle = proxy.admin("/api/v1/traffic", proxy.token).json()["open_connections"] == 0
        found = proxy.admin("/api/v1/records", proxy.token, limit=1).json()
        last = json.loads(proxy.log.read_text().splitlines()[-1])
        return is_idle and found["covers"]["complete"] and found["records"] == [last]

    eventually(has_all)
    return proxy


@pytest.fixture
def leak(company):
    """The agent ml-1 has sent 3 MiB to a bucket, amid the ordinary traffic of three teams."""
    for agent in ("ml-1", "ml-2", "web-1", "ops-1"):
        company.upload(agent, "model.example", 2000)
    company.get("web-1", "js.cdn.example")
    company.get("ml-1", "paste.example")
    company.use_credential("ml-1")
    for _ in range(3):
        company.upload("ml-1", "drop.store.example", 2**20)
    indexed(company.proxy)
    return company


def search(page, **filters):
    page.locator("#search").evaluate("form => form.reset()")
    for name, value in filters.items():
        field = page.locator(f"#search [name={name}]")
        field.select_option(value) if name == "verdict" else field.fill(value)
    page.locator("#search [name=since]").press("Enter")


def confirm(page, verb, outcome):
    dialog = page.get_by_role("dialog")
    dialog.get_by_role("button", name=verb, exact=True).click()
    expect(dialog.get_by_role("button", name="Close")).to_be_focused()
    expect(dialog).to_contain_text(outcome)
    page.keyboard.press("Escape")


def test_a_leak_is_traced_from_an_alerts_link_and_stopped(leak, page):
    proxy, port = leak.proxy, leak.origin.port
    link = f"http://127.0.0.1:{proxy.admin_port}/#/history?rule=ml/store&since=1h"
    page.goto(link)
    page.get_by_label("Admin token").fill(leak.admin("read", "halt"))
    page.keyboard.press("Enter")
    uploaders = page.locator("#uploaders tbody tr")
    expected = ["ml-1", "ml", "ml@corp.example", f"drop.store.example:{port}", "ml/store", "3 MiB"]
    expect(uploaders.locator("td:not(.actions)")).to_have_text(expected)
    expect(page.locator("#new_destinations tbody tr")).to_contain_text(["drop.store.example"])
    expect(page.locator("#coverage")).to_contain_text(proxy.record("policy")["instance"])
    expect(page.locator("#caveats")).to_be_empty()
    expect(page.locator("#record-table tbody tr", has_text="drop.store.example")).to_contain_text(["2 records"] * 3)
    assert page.url == link

    uploaders.get_by_role("link", name="ml-1").click()
    expect(page).to_have_title("ml-1 · egressgate")
    assert page.url.endswith("#/agent/ml-1?since=1h")
    expect(page.locator("#history-note")).to_contain_text("#ml-team")
    expect(page.get_by_role("img", name="Passed 5, Refused 1")).to_be_visible()
    expect(page.locator("#credentials tbody td")).to_contain_text(["hub", "hub.example", "1"])
    expect(page.locator("#refusals tbody td")).to_contain_text(["paste.example", "explicit_deny"])
    expect(page.locator("#destinations tbody tr")).to_have_count(4)

    with proxy.tunnel("drop.store.example", port, leak.login("ml-1")) as tunnel:
        page.get_by_role("button", name="Halt agent ml-1").press("Enter")
        page.keyboard.press("Enter")  # The focus is on Cancel.
        expect(page.get_by_role("dialog")).to_be_hidden()
        assert proxy.records("halt") == []
        page.get_by_role("button", name="Halt agent ml-1").click()
        confirm(page, "Halt", "Halted all traffic from ml-1.")
        assert wire.read_to_end(tunnel) == b""
    seen = len(leak.origin.requests)
    assert (leak.get("ml-1", "model.example").json["reason"], len(leak.origin.requests)) == ("halted", seen)

    page.get_by_role("button", name="Revoke tokens").click()
    confirm(page, "Revoke", "Revoked 1 token of ml-1.")
    page.get_by_role("button", name="Lift the halt").click()
    confirm(page, "Lift", "Lifted the halt of all traffic from ml-1.")
    expect(page.locator("#warnings")).to_be_empty()
    assert (leak.get("ml-1", "model.example").status, len(leak.origin.requests)) == (407, seen)

    page.go_back()
    expect(page.locator("#search [name=rule]")).to_have_value("ml/store")
    expect(uploaders).to_have_count(1)
    page.go_forward()
    expect(page.locator("#record-table")).to_contain_text("revoked · by person-")


def test_each_filter_narrows_the_search_and_is_in_its_link(leak, visit):
    page = visit(leak.proxy, view="/history")
    uploaders = page.locator("#uploaders tbody tr")
    expect(uploaders).to_have_count(5)
    page.locator("#uploaders").get_by_role("button", name="Show all 7").click()
    expect(uploaders).to_have_count(7)
    page.locator("#sent-chart a[href]").last.click()
    expect(page.locator("#search [name=until]")).to_have_value(re.compile(r" \+05:30$"))
    page.get_by_role("link", name="Clear").click()
    expect(page.locator("#search [name=until]")).to_have_value("")

    agents = page.locator("#agents tbody td:first-child")
    cases = [
        ({"agent": "ml-*"}, ["ml-1", "ml-2"]),
        ({"principal": "ops@corp.example"}, ["ops-1"]),
        ({"team": "web"}, ["web-1"]),
        ({"host": "*.store.example"}, ["ml-1"]),
        ({"rule": "web/cdn"}, ["web-1"]),
        ({"verdict": "deny"}, ["ml-1"]),
    ]
    for filters, expected in cases:
        search(page, **filters)
        eventually(lambda expected=expected: sorted(agents.all_inner_texts()) == expected)
        assert dict(parse_qsl(page.url.partition("?")[2])) == filters

    search(page, since="2020-01-01", until="2020-01-02 12:00")  # These mean the zone that the page shows.
    expect(page.locator("#coverage")).to_contain_text("From 2020-01-01 00:00:00 +05:30 to 2020-01-02 12:00:00 +05:30")
    expect(page.locator("#records")).to_contain_text("No record matches")
    search(page, since="yesterday")
    expect(page.locator("#search-problem")).to_contain_text("is not a time")
    expect(page.locator("#results")).to_be_hidden()
    go(page, "/history?hots=a.example")
    expect(page.locator("#search-problem")).to_contain_text("hots")
    go(page, "/agent/%")
    expect(page.locator("#search-problem")).to_contain_text("agent")

    go(page, f"/history?team=web&token={leak.admin('read')}&since=1h")
    expect(page.locator("#who")).to_contain_text("(read)")
    expect(agents).to_have_text(["web-1"])
    assert page.url.endswith("/#/history?team=web&since=1h")
    expect(page.get_by_role("button", name=re.compile("Halt|Revoke"))).to_have_count(0)


def test_records_are_paged_and_exported_and_stay_text(start, visit):
    proxy = start()
    token = proxy.call("tokens", agent="ci-1", principal=MARKUP).json()["token"]
    for host in ["<b>bold", *(f"n{number}.example" for number in range(59))]:
        proxy.connect(f"{host}:443", wire.basic("ci-1", token))
    page = visit(indexed(proxy), view="/history?verdict=deny")
    rows = page.locator("#record-table tbody tr")
    expect(rows).to_have_count(50)
    expect(rows.first).to_contain_text("n58.example")
    page.get_by_role("link", name="Older").click()
    expect(page.locator("#records-title")).to_be_focused()
    page.reload()
    expect(rows).to_have_count(10)
    expect(rows.first).to_contain_text("n8.example")
    expect(rows.last).to_contain_text("<b>bold")
    rows.first.get_by_text("1 record").click()
    assert json.loads(page.locator("#record-table pre").inner_text()) == proxy.record(host="n8.example")
    expect(rows.first).to_contain_text(MARKUP)
    expect(page.locator("main img, main b")).to_have_count(0)

    def export(form):
        with page.expect_download() as download:
            page.get_by_role("button", name=f"Export {form}").click()
        return download.value.path().read_text("utf-8-sig")

    assert json.loads(export("JSON"))["records"] == proxy.records(verdict="deny")
    assert [row["principal"] for row in csv.DictReader(export("CSV").splitlines())] == ["", *[f"'{MARKUP}"] * 59]


def test_a_time_on_the_page_can_be_pasted_into_since(start, visit):
    proxy = start()
    proxy.connect("early.example:443")
    early = proxy.record()["time"][:19]
    eventually(lambda: datetime.now(UTC).isoformat()[:19] > early)
    proxy.connect("late.example:443")
    page = visit(proxy)
    for choice, zone in (("system", "+05:30"), ("utc", "UTC")):
        with page.expect_event("load"):
            page.get_by_label("Time zone").select_option(choice)
        shown = page.locator("#decision-rows time").first.inner_text()
        assert all(text.endswith(f" {zone}") for text in page.locator("time").all_text_contents())
        found = proxy.cli("audit", "tail", "--json", "--since", shown).stdout.splitlines()
        assert [json.loads(line)["host"] for line in found] == ["late.example"]


def test_a_teams_own_on_call_halts_a_host_for_that_team_alone(leak, visit):
    proxy = leak.proxy
    page = visit(proxy, leak.admin("read", "halt:team=ml"), view="/history?host=model.example")
    expect(page.get_by_role("button", name="Halt agent")).to_have_count(2)
    page.locator("#history-actions").get_by_role("button", name="Halt host").click()
    confirm(page, "Halt", "Halted traffic to model.example from the agents ml-*.")
    assert [leak.get(agent, "model.example").status for agent in ("ml-2", "web-1")] == [403, 200]

    page.get_by_role("button", name="Halt…").click()
    page.get_by_role("dialog").get_by_label("Agents").fill("web-1")
    page.keyboard.press("Enter")
    expect(page.get_by_role("dialog").get_by_role("alert")).to_contain_text("may not")

    page = visit(proxy, leak.admin("read:team=ml", "halt:team=ml"), view="/history")
    expect(page.locator("#agents tbody tr")).to_have_count(2)
    expect(page.locator("main")).not_to_contain_text(re.compile("web-1|ops-1|cdn"))
    page.get_by_role("link", name="Teams").click()
    page.get_by_role("button", name="Halt team").click()
    confirm(page, "Halt", "Halted all traffic from team ml.")
    assert leak.get("ml-2", "a.store.example").json["reason"] == "halted"


def test_a_mistyped_halt_warns_and_each_banners_command_lifts_it(company, visit):
    proxy = company.proxy
    proxy.call("halts", host="*.store.example")
    page = visit(proxy, company.admin("halt"))
    page.get_by_role("button", name="Halt…").click()
    page.keyboard.type("suport-1")
    confirm(page, "Halt", re.compile("no such agent is known", re.IGNORECASE))
    commands = page.locator("#warnings .entry code")
    expect(commands).to_have_count(2)
    for command in commands.all_inner_texts():
        program, *arguments = shlex.split(command)
        assert (program, proxy.cli(*arguments).returncode) == ("egressgate", 0)
    expect(commands).to_have_count(0)


def test_an_agents_page_says_why_it_is_tainted_and_only_the_scope_clears_that(company, visit):
    proxy = company.proxy
    proxy.call("taints", agent="ml-1", taints=[{"name": "private", "read": MARKUP, "rule": "wiki"}])
    page = visit(proxy, company.admin("read", "halt", "clear:team=web"), view="/agent/ml-1")
    expect(page.locator("#taints")).to_contain_text(f"because it read {MARKUP} under rule wiki")
    expect(page.locator("#taints").locator("button, img")).to_have_count(0)
    go(page, "/agent/ml-2")
    expect(page.locator("#taints")).to_be_empty()
    assert company.get("ml-1", "model.example").json["reason"] == "tainted"

    page = visit(proxy, company.admin("read", "clear:team=ml"), view="/agent/ml-1")
    page.get_by_role("button", name="Clear the taint private").click()
    confirm(page, "Clear", "Cleared the taint private of ml-1.")
    expect(page.locator("#taints")).to_be_empty()
    assert company.get("ml-1", "model.example").status == 200


def test_a_view_says_what_it_does_not_cover(start, visit):
    page = visit(start(flavour="redis", instance="east-1"))
    expect(page.locator("#replica")).to_contain_text("only the traffic of the replica east-1")

    def as_if_indexing(route):
        summary = route.fetch().json()
        route.fulfill(json=summary | {"covers": summary["covers"] | {"complete": False}})

    page.route("**/records/summary?*", as_if_indexing)
    go(page, "/history")
    warnings = page.locator("#caveats p")
    expect(warnings).to_contain_text(["only the traffic of the replica east-1", "still being built"])
    page.unroute_all(behavior="wait")
    expect(warnings).to_have_count(1)


LOW_CONTRAST = """() => {
    const paint = document.createElement("canvas").getContext("2d", {willReadFrequently: true});
    const luminance = (...colours) => {
        for (const colour of colours) { paint.fillStyle = colour; paint.fillRect(0, 0, 1, 1); }
        const [r, g, b] = [...paint.getImageData(0, 0, 1, 1).data].map((part) => ((part / 255 + 0.055) / 1.055) ** 2.4);
        return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
    };
    const behind = (node) => node ? [...behind(node.parentElement), getComputedStyle(node).backgroundColor] : [];
    const hasText = (node) => [...node.childNodes].some((child) => child instanceof Text && child.data.trim());
    const shown = [...document.querySelectorAll("body *")].filter((node) => hasText(node) && node.checkVisibility());
    return shown.filter((node) => {
        const [back, front] = [luminance(...behind(node)), luminance(getComputedStyle(node).color)];
        return Math.max(back, front) / Math.min(back, front) < 4.5;
    }).map((node) => node.textContent);
}"""
TOO_WIDE = """() => [document.documentElement, ...document.querySelectorAll("section, .rows, .scroll")]
    .filter((node) => node.scrollWidth > node.clientWidth).map((node) => node.id || node.parentElement?.id || "page")"""


def test_every_view_is_readable_on_a_phone_in_both_themes(leak, visit):
    proxy, long = leak.proxy, ".".join(["x" * 60] * 3)
    leak.get("ml-1", f"{long}.example")
    proxy.call("halts", agent="web-2", host="js.cdn.example")
    indexed(proxy)
    with proxy.dial() as sock:
        sock.sendall(leak.request("ops-1", "deploy.example", "POST", f"/{long}"))
        page = visit(proxy)
        page.set_viewport_size({"width": 390, "height": 844})
        last_rows = {"/": "#rule-rows", "/teams": "#team-rows", "/agent/ml-1": "#records", "/history": "#agents"}
        for view, rows in last_rows.items():
            go(page, view)
            expect(page.locator(f"{rows} td").first).to_be_visible()
            assert page.evaluate(TOO_WIDE) == [], view
            for theme in ("light", "dark"):
                page.emulate_media(color_scheme=theme)
                assert page.evaluate(LOW_CONTRAST) == [], (view, theme)
    for view, panel in (("/history", "#uploaders"), ("/", "#decision-rows")):
        go(page, view)
        row = page.locator(f"{panel} tr", has_text="drop.store.example").first
        host, agent = (row.get_by_role("link", name=name).first.bounding_box() for name in ("drop.store", "ml-1"))
        assert (host["height"] < 20, agent["height"] < 20, agent["x"] + agent["width"] < 390) == (True, True, True)
    page.get_by_label("Filter decisions").fill("paste")
    expect(page.locator("#decision-rows tr")).to_have_count(1)


def test_an_agents_page_lists_what_it_did(prepare, visit):
    deeds = {
        "push:refs/heads/a, push:refs/heads/b": {"repository": "acme/app"},
        "mutation:createPullRequest": {},
        "tool:search": {},
        "model:small-1": {"tokens": 1200},
        "package:left-pad@1.3.0": {},
        "package:only-looked-at": {},
    }
    usual = {
        "v": 1,
        "time": timestamp(),
        "agent": "ci-1",
        "host": "a.example",
        "port": 443,
        "id": "1",
        "method": "POST",
    }
    records = [
        usual | {"operation": operation, "request_number": number} | step | more
        for number, (operation, more) in enumerate(deeds.items(), start=1)
        for step in ({"event": "decision", "verdict": "allow"}, {"event": "request", "bytes_up": 1, "bytes_down": 1})
    ]
    (proxy := prepare()).state.mkdir(0o700)
    fleet.write(proxy.log, (record | {"seq": seq} for seq, record in enumerate(records, start=1)))
    page = visit(indexed(proxy.start()), view="/agent/ci-1")
    expect(page.locator("#pushes tbody td")).to_contain_text(["refs/heads/a", "acme/app", "refs/heads/b", "acme/app"])
    expect(page.locator("#pull_requests tbody tr")).to_contain_text(["createPullRequest"])
    expect(page.locator("#tools tbody tr")).to_contain_text(["search"])
    expect(page.locator("#models tbody td")).to_have_text(["small-1", "a.example:443", "1", "1,200"])
    expect(page.locator("#packages tbody tr")).to_have_text([re.compile("left-pad@1.3.0")])
    expect(page.locator("#mutations")).to_be_hidden()
    expect(page.locator("#record-table tbody tr")).to_have_count(6)
    page.locator("#record-table").get_by_text("2 records").first.click()
    expect(page.locator("#record-table pre")).to_contain_text(['"event": "decision"', '"event": "request"'])
