"""What `serve` does without, so that a sandbox that starts its own proxy does not wait long; and odd ways to start."""

import signal
import subprocess
import sys

import pytest

from tests.lab import wire
from tests.lab.origins import server_context
from tests.lab.process import clean_environment, rule
from tests.lab.waiting import eventually

HOST = "allowed.test"
NOTE_IMPORTS = """
import sys, threading
log = open("imports", "a", buffering=1)
def note(event, arguments):
    if event == "import":
        print(arguments[0], threading.current_thread() is threading.main_thread(), file=log)
sys.addaudithook(note)
"""


def test_serve_imports_only_what_it_needs_and_no_library_on_the_loop_for_a_request(start, web):
    origin = web(tls=server_context(HOST))
    proxy = start([rule(HOST, origin.port, inspect=True)], flavour="serve", prelude=NOTE_IMPORTS)
    assert proxy.admin("/readyz").status_code == 200
    at_start = (proxy.folder / "imports").read_text().splitlines()
    with proxy.tls(HOST, origin.port, inspected=True) as sock:
        assert wire.ask(sock, wire.request("/", HOST)).status == 200
    later = dict(map(str.split, (proxy.folder / "imports").read_text().splitlines()[len(at_start) :]))

    packages = {line.split()[0].partition(".")[0] for line in at_start}
    assert "uvloop" in packages
    assert packages.isdisjoint({"botocore", "dns", "docker", "google", "graphql", "mitmproxy", "redis", "rich"})
    assert {name for name in later if name.startswith("mitmproxy.")} <= {
        *("mitmproxy.certs", "mitmproxy.coretypes", "mitmproxy.coretypes.serializable")
    }
    assert "mitmproxy" in later
    on_the_loop = {name.partition(".")[0] for name, is_main_thread in later.items() if is_main_thread == "True"}
    assert on_the_loop <= sys.stdlib_module_names


@pytest.mark.parametrize("closed", ["<&-", "<&- >&- 2>&-"])
def test_it_starts_and_stops_cleanly_when_its_standard_streams_are_closed(prepare, closed):
    proxy = prepare(flavour="serve")
    command = ["sh", "-c", f'exec "$@" {closed}', "sh", *proxy.command()]
    proxy.process = subprocess.Popen(command, cwd=proxy.folder, env=clean_environment())
    eventually(lambda: (proxy.state / "proxy.json").exists() or proxy.process.poll() is not None)
    assert proxy.stop(signal.SIGTERM) == 0
