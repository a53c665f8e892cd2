"""Real programs, set up by `egressgate env` alone, in a namespace whose resolver is the DNS stub.

What a refused program prints must hold what its row of docs/clients.md quotes.
"""

import json
import re
import subprocess

import pytest

from tests.lab.needs import need_programs
from tests.lab.origins import server_context
from tests.lab.process import ROOT, clean_environment, rule

PROXY = "127.0.0.2"
ROWS = {
    cells[0]: cells
    for line in (ROOT / "docs/clients.md").read_text().partition("## Tested programs")[2].splitlines()
    if (cells := [cell.strip() for cell in line.strip("|").split(" | ")]) and line.startswith("| ")
}
# In a mount namespace of its own, so that the machine's files stay as they are.
CONFINED = 'mount --bind "$0" /etc/resolv.conf; exec "$@"'


class Bench:
    def __init__(self, start, folder, inspected):
        self._start, self.folder, self.inspected = start, folder, inspected
        self.site, self.tls = folder / "site", server_context("allowed.test", "denied.test")
        self.site.mkdir()
        (folder / "resolv.conf").write_text(f"nameserver {PROXY}\n")

    def start(self, origin=None, **more):
        """In the tunnelled case no rule inspects, and clients trust the origin only because of --origin-ca."""
        self.origin = origin
        allow = rule("allowed.test", origin.port if origin else 443, inspect=self.inspected) | more
        self.proxy = self._start([allow], dns_listen=f"{PROXY}:53")
        self.environment = clean_environment(HOME=self.folder) | json.loads(self.proxy.cli("env", "--json").stdout)

    def run(self, *command, **environment):
        need_programs("unshare", command[0])
        result = subprocess.run(
            ["unshare", "--mount", "sh", "-ec", CONFINED, self.folder / "resolv.conf", *command],
            cwd=self.folder,
            env=self.environment | environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=120,
        )
        return result.returncode, result.stdout + result.stderr

    def works(self, *command, via=None, **environment):
        status, output = self.run(*command, **environment)
        assert status == 0, output
        records = self.proxy.records(verdict="allow", host="allowed.test")
        assert {record.get("via") for record in records} == {via}
        assert any(record.get("method") not in (None, "CONNECT") for record in records) == self.inspected
        return output

    def is_refused(self, row, *command, **environment):
        before = getattr(self.origin, "connections", None)
        status, output = self.run(*command, **environment)
        _, _, tunnelled, inspected, sees = ROWS[row]
        assert (inspected if self.inspected else tunnelled) == "yes"
        assert status != 0
        assert re.match("`(.*?)`", sees)[1] in " ".join(output.split()), output
        assert getattr(self.origin, "connections", None) == before
        assert [record for event in ("decision", "dns") for record in self.proxy.records(event, host="denied.test")]


@pytest.fixture
def tunnelled(namespace, start, tmp_path):
    return Bench(start, tmp_path, inspected=False)


@pytest.fixture(params=["tunnelled", "inspected"])
def bench(namespace, request, start, tmp_path):
    return Bench(start, tmp_path, inspected=request.param == "inspected")


@pytest.fixture
def site(bench, web):
    """A bench whose origin serves the folder `site`."""
    bench.start(web(bench.site, port=443, tls=bench.tls))
    return bench
