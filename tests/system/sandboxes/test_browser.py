"""Chromium in a sandbox, with no settings of its own."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

from egressgate import Sandbox
from egressgate.netpolicy.docker.deployment import Deployment
from tests.lab.image import BASE
from tests.lab.needs import need_programs, unavailable
from tests.lab.origins import server_context
from tests.lab.process import policy_text, rule
from tests.lab.stack import ORIGIN
from tests.lab.waiting import eventually

FLAGS = ["--headless", "--no-sandbox", "--disable-gpu", "--dump-dom"]
DEBIANS = Path("/usr/lib/chromium")


def test_it_opens_an_inspected_host_as_its_agent(start, web, tmp_path):
    need_programs("chromium", "bwrap")
    (site := tmp_path / "site").mkdir()
    (site / "page.html").write_text("<p>loaded</p>")
    origin = web(site, tls=server_context("site.test"))
    proxy = start([rule("site.test", origin.port, inspect=True, agents=["browser"])])
    command = ["chromium", *FLAGS, f"https://site.test:{origin.port}/page.html"]

    with Sandbox(backend="process", agent="browser", policy=proxy.policy, state_dir=proxy.state).start() as box:
        untrusting = box.exec(command, env={"HOME": "/var/tmp"})
        assert ("ERR_CERT_AUTHORITY_INVALID" in untrusting.stderr, origin.requests) == (True, [])
        (refusal,) = (each for each in box.refusals() if each.host == "site.test")
        assert (refusal.reason, refusal.suggestion, "CA" in refusal.detail) == ("ca_not_trusted", None, True)

        result = box.exec(command)
        assert "<p>loaded</p>" in result.stdout, result.stderr
    assert {record["agent"] for record in proxy.records(host="site.test", method="GET")} == {"browser"}


def test_chromium_works_in_a_lasting_home_with_the_proxys_ca_and_then_without(start, web):
    need_programs("chromium", "bwrap")
    inspected, plain = web(tls=server_context("site.test")), web()
    for url, allow in (
        (f"https://site.test:{inspected.port}/", rule("site.test", inspected.port, inspect=True)),
        (f"http://site.test:{plain.port}/", rule("site.test", plain.port)),
    ):
        proxy = start([allow])
        sandbox = Sandbox(backend="process", home="browser", policy=proxy.policy, state_dir=proxy.state)
        result = sandbox.run(["chromium", *FLAGS, url])
        assert "hello" in result.stdout, result.stderr


def portable_chromium(folder):
    """Copy this machine's Chromium and its libraries, since the tests' image has neither."""
    if not DEBIANS.is_dir():
        unavailable(f"there is no {DEBIANS}")
    subprocess.run(["cp", "--archive", "--reflink=auto", DEBIANS, folder], check=True)
    loaded_later = [
        path for name in ("softokn3", "freeblpriv3", "nssckbi") for path in Path("/usr/lib").glob(f"*/lib{name}.so")
    ]
    linked = subprocess.check_output(["ldd", DEBIANS / "chromium", *loaded_later], text=True)
    for library in {*loaded_later, *map(Path, re.findall(r"=> (/\S+)", linked))}:
        shutil.copy(library, folder)


@pytest.mark.xdist_group("docker")
@pytest.mark.timeout(400)
def test_it_does_so_on_docker_too(stack, cleanup):
    """The stack's origin has no TLS, so the page is the proxy's own refusal of a request inside the tunnel."""
    portable_chromium(folder := stack.engine.folder / "chromium")
    cleanup.callback(shutil.rmtree, folder)

    def enforce(*rules):
        (stack.folder / "egress.yaml").write_text(policy_text(rules))
        eventually(lambda: Deployment.find().admin.get("policy")["allows"] == len(rules), 30)

    cleanup.callback(enforce, ORIGIN)
    enforce(ORIGIN, {"host": "site.test", "requests": ["POST /"], "agents": ["browser"]})
    sandbox = Sandbox(BASE, agent="browser", mounts=f"{folder}:/chromium", env={"LD_LIBRARY_PATH": "/chromium"})
    result = sandbox.run(["/chromium/chromium", *FLAGS, "https://site.test/"])
    assert "request_not_allowed" in result.stdout, result.stderr
    assert {record["agent"] for record in stack.records(host="site.test", method="GET")} == {"browser"}
