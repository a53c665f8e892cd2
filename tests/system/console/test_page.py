"""The console in Chromium, against a real proxy."""

import json
import re
from datetime import UTC, datetime, timedelta

import pytest
from dnslib import DNSRecord
from playwright.sync_api import expect

from tests.behaviour.test_approvals import guarded, knock
from tests.behaviour.test_sandbox_traffic import paste
from tests.lab import wire
from tests.lab.origins import echo
from tests.lab.process import egressgate, free_port, rule
from tests.lab.waiting import eventually
from tests.system.console.conftest import go

pytestmark = pytest.mark.xdist_group("console")

MARKUP = "<img/src=x/onerror=alert(1)>"


def test_signing_in_and_out(start, page):
    proxy, asked = start(), []
    home = f"http://127.0.0.1:{proxy.admin_port}/"
    page.on("request", lambda request: asked.append(request.url))
    page.goto(home)
    page.get_by_label("Admin token").fill("not-the-right-token")
    page.keyboard.press("Enter")
    expect(page.locator("#sign-in-problem")).to_contain_text("does not accept")
    expect(page.locator("main")).to_be_hidden()

    page.goto(f"{home}#token={proxy.token}")
    expect(page.locator("#who")).to_have_text("admin (all)")
    assert (page.url, page.context.cookies(), page.evaluate("localStorage.length")) == (home, [], 0)
    assert all(url.startswith(home) and proxy.token not in url for url in asked)
    eventually(lambda: f"Console   {home}" in proxy.output)

    page.get_by_role("button", name="Sign out").click()
    expect(page.get_by_label("Admin token")).to_be_focused()
    assert page.evaluate("sessionStorage.length") == 0
    assert proxy.token not in proxy.stop_and_read()


def test_decisions_are_charted_filtered_and_paused(start, web, visit):
    origin, soon = web(), datetime.now(UTC) + timedelta(days=3)
    allows = [rule("api.example", origin.port, expires=soon), rule("old.example", 443, expires="2020-01-01")]
    proxy = start(allows, ["evil.example"])
    proxy.get("api.example", origin.port)
    proxy.connect("evil.example:443")
    page = visit(proxy)
    rows, rules = page.locator("#decision-rows tr"), page.locator("#rule-rows tr")
    expect(rows).to_contain_text(["evil.example:443", "api.example"])
    expect(page.get_by_role("img", name="Allowed 1, Refused 1")).to_be_visible()
    assert page.locator("#chart .deny").bounding_box()["height"] > 20
    expect(rules.first.locator("td")).to_contain_text(["allow", "api.example", "1", "0", " B", " B", "in 3 days"])

    page.keyboard.press("/")
    page.keyboard.type("API.")
    expect(rows).to_contain_text(["api.example"])
    expect(rows).to_have_count(1)
    page.get_by_label("Filter decisions").fill("")
    page.get_by_label("Verdict of decisions").select_option("deny")
    expect(rows.first).to_contain_text("evil.example")
    page.get_by_label("Order").select_option("expiry")
    expect(rules.first).to_contain_text("expired")

    page.get_by_role("button", name="Pause").click()
    proxy.connect("late.example:443")
    with page.expect_response(lambda response: "activity" in response.url and "late.example" in response.text()):
        expect(page.locator("#refused")).to_contain_text("late.example")
    expect(rows).to_have_count(1)
    page.get_by_role("button", name="Resume").click()
    expect(rows).to_have_count(2)


def test_the_copied_command_ends_the_refusal(start, visit):
    proxy = start(dns_listen="127.0.0.1:0")
    proxy.connect("cdn.example:443")
    page = visit(proxy)
    page.get_by_role("button", name="Why cdn.example").press("Enter")
    expect(page.get_by_text("No rule allows it.")).to_be_visible()
    page.keyboard.press("Tab")
    for _ in range(2):
        DNSRecord.question("direct.example").send("127.0.0.1", int(proxy.dns.rpartition(":")[2]), timeout=20)
    expect(page.locator(".refusal")).to_contain_text(["direct.example", "cdn.example"])
    page.keyboard.press("Enter")  # The focus outlived the change of order.
    expect(page.get_by_role("button", name="Copied")).to_be_visible()

    paste(page.evaluate("navigator.clipboard.readText()"), proxy)
    expect(page.locator(".refusal", has_text="cdn.example")).to_contain_text("now allowed")
    expect(page.locator(".entry")).to_have_count(0)


def test_approvals_are_answered_by_keyboard_and_mouse(start, tcp, visit):
    origin = tcp(echo)
    proxy, target = start([guarded(origin, "deploy.example")]), f"deploy.example:{origin.port}"
    with knock(proxy, target, proxy.login("ci-1")) as first, knock(proxy, target, proxy.login("ci-2")) as second:
        proxy.waiting(2)
        page = visit(proxy)
        expect(page).to_have_title("(2) egressgate")
        approve = page.locator("li", has_text="ci-1").get_by_role("button", name="Approve this host for 1 hour")
        expect(approve).to_be_enabled()
        # Click the next row's button at the very moment that it moves up.
        page.evaluate("""() => {
            const list = document.getElementById("approval-list");
            new MutationObserver(() => list.querySelector("button")?.click()).observe(list, {childList: true});
        }""")
        approve.press("Enter")
        assert wire.read_reply(first, body=False).status == 200
        expect(page).to_have_title("(1) egressgate")
        page.get_by_role("button", name="Deny").click()
        assert wire.read_reply(second).json["reason"] == "approval_denied"
    assert proxy.record("approval", action="approved", agent="ci-1", actor="admin")["until"]


def test_an_hour_for_one_request_lets_no_other_through(company, visit):
    proxy = company.proxy
    with proxy.dial() as sock:
        sock.sendall(company.request("ops-1", "deploy.example", "POST", "/releases"))
        (entry,) = proxy.waiting()
        page = visit(proxy)
        narrow, wide = (page.get_by_role("button", name=f"this {what} for 1 hour") for what in ("request", "host"))
        expect(page.locator("#policy")).to_contain_text("identity required")
        expect(narrow).to_contain_text(entry["scopes"]["path"])
        expect(wide).to_contain_text(entry["scopes"]["destination"])
        narrow.click()
        assert wire.read_reply(sock).status == 200
    assert proxy.ask(company.request("ops-1", "deploy.example", "POST", "/releases")).status == 200
    with proxy.dial() as sock:
        sock.sendall(company.request("ops-1", "deploy.example", "DELETE", "/releases"))
        expect(page.locator("#approval-list")).to_contain_text("DELETE")
    assert [seen.method for seen in company.origin.requests] == ["POST", "POST"]


def test_the_live_view_narrows_to_a_team(company, visit):
    proxy = company.proxy
    for agent in ("ml-1", "ops-1"):
        company.get(agent, f"wanted-by-{agent}.example")
    with proxy.dial() as sock:
        sock.sendall(company.request("ops-1", "deploy.example"))
        page = visit(proxy)
        expect(page.locator("#approval-list li")).to_have_count(1)
        page.get_by_role("combobox", name="Team").select_option("ml")
        page.get_by_label("Filter decisions").fill("wanted")
        page.reload()
        assert page.url.endswith("/#/?team=ml&q=wanted")
        expect(page.locator("#approvals-note")).to_have_text("Nothing is waiting · 1 outside this team")
    expect(page.locator("#team-note")).to_contain_text("#ml-team")
    expect(page.get_by_role("img", name="Allowed 0, Refused 1, Would refuse 0, Waiting 0")).to_be_visible()
    expect(page.locator("#decision-rows tr")).to_have_text([re.compile("wanted-by-ml-1")])
    expect(page.locator("#rule-rows tr", has_text="ml/store")).to_contain_text("#ml-team")
    expect(page.locator("#panels")).not_to_contain_text("ops")
    page.get_by_role("button", name="Why wanted-by-ml-1").click()
    expect(page.get_by_text("The file of team ml is")).to_contain_text("ml.yaml")

    (proxy.folder / "ops.yaml").write_text("egress: {alow: []}")
    page.get_by_role("link", name="Teams").click()
    expect(page.locator("#team-rows tr")).to_contain_text(["loaded", "report", "alow"])
    expect(page.locator("#warnings")).to_contain_text("Team ops has a file that does not load")
    go(page, "/?team=absent")
    expect(page.locator("#team-note")).to_contain_text("no team absent")
    expect(page.locator("#panels")).to_be_hidden()


def test_a_tools_arguments_and_a_refused_operation_are_shown_as_text(start, tcp, visit):
    origin, markup = tcp(), "<img src=x onerror=alert(1)>"
    proxy = start([rule("tools.test", origin.port, mcp={"ask": ["deploy"]})])

    def call(tool):
        message = {"jsonrpc": "2.0", "id": 1, "method": "tools/call"}
        body = json.dumps(message | {"params": {"name": tool, "arguments": {"to": markup, "notes": "word " * 60}}})
        place, fields = f"tools.test:{origin.port}", ("Content-Type: application/json", f"Content-Length: {len(body)}")
        return wire.request(f"http://{place}/mcp", place, "POST", *fields) + body.encode()

    proxy.ask(call(markup))
    with proxy.dial() as sock:
        sock.sendall(call("deploy"))
        page = visit(proxy)
        expect(page.locator("#approval-list pre")).to_contain_text(f'deploy({{"to": "{markup}"')
        for panel in ("#refused-list", "#decision-rows"):
            expect(page.locator(panel)).to_contain_text(f"tool:{markup}")
        expect(page.locator("#rule-rows")).to_contain_text("mcp")
        page.get_by_role("link", name="History").click()
        page.get_by_label("Operation").fill("tool:<img*")
        page.get_by_role("button", name="Search").click()
        expect(page.locator("#record-table tbody tr")).to_have_text([re.compile(re.escape(f"tool:{markup}"))])
        expect(page.locator("main img")).to_have_count(0)


def test_a_scoped_token_sees_only_what_it_may_use(start, tcp, visit):
    origin = tcp(echo)
    proxy = start([guarded(origin)])
    views = {"read": (5, 0), "approve": (1, 3), "issue:ci-*": (0, 0)}
    with knock(proxy, f"deploy.test:{origin.port}"):
        proxy.waiting()
        for number, (scope, (sections, buttons)) in enumerate(views.items()):
            page = visit(proxy, proxy.call("admins", name=f"person-{number}", scopes=[scope]).json()["token"])
            expect(page.locator("#approval-list li" if sections else "#no-scope")).to_be_visible()
            expect(page.locator("section:visible")).to_have_count(sections)
            expect(page.locator("#approval-list button")).to_have_count(buttons)
            expect(page.locator("#connection")).to_have_text("Connected")


def test_it_says_when_the_proxy_is_gone_and_comes_back_with_it(start, visit):
    proxy = start(admin=f"127.0.0.1:{free_port()}")
    proxy.connect("before.example:443")
    page = visit(proxy)
    expect(page.locator("#decision-rows")).to_contain_text("before.example")
    proxy.stop()
    expect(page.locator("#connection")).to_contain_text("Disconnected")
    proxy.start().connect("after.example:443")
    proxy.call("halts", agent="ci-1")
    expect(page.locator("#connection")).to_have_text("Connected")
    expect(page.locator("#decision-rows tr").first).to_contain_text("after.example")
    expect(page.locator("#warnings")).to_contain_text("Halted: ci-1")


def test_what_others_wrote_stays_text(start, visit):
    proxy = start([rule("deploy.example", 80, approval="required", purpose=MARKUP)], audit_paths=True)
    proxy.connect("<b>bold:443")
    token = proxy.call("tokens", agent="ci-1", principal=MARKUP).json()["token"]
    with proxy.dial() as sock:
        sock.sendall(
            wire.request(f"http://deploy.example/{MARKUP}", "deploy.example", "GET", wire.basic("ci-1", token))
        )
        proxy.waiting()
        page = visit(proxy)
        for panel in ("#approvals", "#decisions", "#rules"):
            expect(page.locator(panel)).to_contain_text(MARKUP)
    expect(page.locator("#refused")).to_contain_text("<b>bold")
    expect(page.locator("main img, main b, .entry")).to_have_count(0)
    parse = "() => { try { document.body.innerHTML = '<b>x</b>' } catch (error) { return error.name } }"
    assert page.evaluate(parse) == "TypeError"


def test_the_theme_follows_the_system_until_one_is_chosen(start, visit):
    page, light, dark = visit(start()), "rgb(243, 245, 248)", "rgb(14, 18, 24)"
    expect(page.locator("body")).to_have_css("background-color", light)
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).to_have_css("background-color", dark)
    page.get_by_label("Theme").select_option("light")
    page.reload()
    expect(page.locator("body")).to_have_css("background-color", light)


def test_a_rebound_name_gets_nothing_and_a_listed_one_works(start, page, visit):
    proxy = start(admin_host="console.example")
    assert page.goto(f"http://rebound.example:{proxy.admin_port}/").status == 403
    fetch = """token => Promise.all(["/metrics", "/readyz", "/api/v1/policy"].map(
        async path => (await fetch(path, {headers: {Authorization: `Bearer ${token}`}})).status))"""
    assert page.evaluate(fetch, proxy.token) == [403, 403, 403]
    visit(proxy, host="console.example")
    assert page.evaluate(fetch, proxy.token) == [200, 200, 200]


def test_another_site_can_neither_frame_it_nor_call_it(start, web, page):
    proxy, other = start(), web()
    home = f"http://127.0.0.1:{proxy.admin_port}/"
    page.goto(f"http://127.0.0.1:{other.port}/")
    page.set_content(f'<iframe src="{home}"></iframe>')
    assert page.frames[1].url.startswith("chrome-error:")
    with page.expect_response(f"{home}api/v1/halts") as answer:
        page.set_content(f'<form method="post" action="{home}api/v1/halts"><button>Go</button></form>')
        page.get_by_role("button").click()
    assert answer.value.status == 403


def test_the_page_that_the_command_opens_signs_in(start, page):
    proxy = start()
    assert egressgate("console", "--open", "--state-dir", proxy.state, BROWSER="true").returncode == 0
    page.goto((proxy.state / "console.html").as_uri(), wait_until="commit")
    expect(page.locator("#policy")).to_contain_text("0 allow rules")
    assert proxy.token not in page.url
