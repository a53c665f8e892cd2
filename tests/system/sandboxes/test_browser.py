"""Chromium in a sandbox, with no settings of its own."""

from egressgate import Sandbox
from tests.lab.needs import need_programs
from tests.lab.origins import server_context
from tests.lab.process import rule

CHROMIUM = ["chromium", "--headless", "--no-sandbox", "--disable-gpu", "--dump-dom"]


def test_it_opens_an_inspected_host_as_its_agent(start, web, tmp_path):
    need_programs("chromium", "bwrap")
    (site := tmp_path / "site").mkdir()
    (site / "page.html").write_text("<p>loaded</p>")
    origin = web(site, tls=server_context("site.test"))
    proxy = start([rule("site.test", origin.port, inspect=True, agents=["browser"])])
    command = [*CHROMIUM, f"https://site.test:{origin.port}/page.html"]

    with Sandbox(backend="process", agent="browser", policy=proxy.policy, state_dir=proxy.state).start() as box:
        untrusting = box.exec(command, env={"HOME": "/var/tmp"})
        assert ("ERR_CERT_AUTHORITY_INVALID" in untrusting.stderr, origin.requests) == (True, [])
        (refusal,) = (each for each in box.refusals() if each.host == "site.test")
        assert (refusal.reason, refusal.suggestion, "CA" in refusal.detail) == ("ca_not_trusted", None, True)

        result = box.exec(command)
        assert "<p>loaded</p>" in result.stdout, result.stderr
    assert {record["agent"] for record in proxy.records(host="site.test", method="GET")} == {"browser"}
