import json
import os
import signal
import socket
import ssl
import subprocess
import sys
from pathlib import Path

import httpx
import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.lab import wire
from tests.lab.forking import Forked
from tests.lab.origins import CA
from tests.lab.ports import free_port
from tests.lab.waiting import PATIENCE, eventually

ROOT = Path(__file__).parents[2]
BIN = Path(sys.executable).parent
ADDON = ROOT / "proxy/script/egressgate_addon.py"


def clean_environment(**extra):
    """The machine's own proxy, CA and egressgate settings must not reach what the tests start."""
    home = () if "HOME" in extra else ("HOME", "XDG_STATE_HOME")
    kept = {name: os.environ[name] for name in ("PATH", "LANG", "TMPDIR", *home) if name in os.environ}
    return kept | {name: str(value) for name, value in extra.items()}


def egressgate(*arguments, cwd=None, timeout=120, **environment):
    command = [BIN / "egressgate", *map(str, arguments)]
    environment = clean_environment(COLUMNS=200, **environment)
    return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=timeout)


def with_own_port(value):
    """Port 0 becomes one of ours. The kernel's choice is free for one protocol only, and only until a stop."""
    return f"{value[:-1]}{free_port()}" if isinstance(value, str) and value.endswith(":0") else value


def rule(host, port, **more):
    """An allow for a test's own origin, which is on loopback and on a port of its own."""
    return {"host": host, "port": port, "protocol": "web", "resolves_to": ["127.0.0.0/8"], **more}


def raw(host, origin, **more):
    """An allow for an origin that does not speak HTTP."""
    return rule(host, origin.port, **{"protocol": "tcp", **more})


def policy_text(allow=(), deny=(), **more):
    return yaml.safe_dump({"egress": {"default": "deny", "allow": list(allow), "deny_explicit": list(deny), **more}})


# A prelude runs first in the process, to inject faults. Python would go on without one that fails.
_PRELUDE = """
try:
    exec({!r}, {{}})
except Exception:
    import os, traceback
    traceback.print_exc()
    os._exit(70)
"""


class Proxy:
    """The proxy as a process: `egressgate serve`, `make run`, or the addon under stock mitmdump."""

    def __init__(self, folder, flavour="serve", prelude="", arguments=(), **settings):
        self.folder, self.flavour = folder, flavour
        self.policy, self.state = folder / "egress.yaml", folder / "state"
        self.log = self.state / "audit.jsonl"
        CA.cert_pem.write_to_path(folder / "origins.pem")
        (folder / "sitecustomize.py").write_text(_PRELUDE.format(prelude))
        defaults = {"policy": self.policy, "state_dir": self.state, "admin": "127.0.0.1:0"}
        self.settings = defaults | {"origin_ca": folder / "origins.pem"} | settings
        self.arguments = list(arguments)
        self.process, self.environment, self._has_prelude = None, {}, bool(prelude)

    def command(self):
        if self.flavour == "mitmdump":
            options = [f"--set=egress_{name}={with_own_port(value)}" for name, value in self.settings.items()]
            own = [
                "--listen-host=127.0.0.1",
                f"--listen-port={free_port()}",
                f"--set=confdir={self.folder / 'mitmproxy'}",
            ]
            return [BIN / "mitmdump", *own, *self.arguments, "-s", ADDON, *options]
        flags = [
            f"--{name.replace('_', '-')}" + ("" if value is True else f"={with_own_port(value)}")
            for name, value in ({"listen": "127.0.0.1:0"} | self.settings).items()
            if value is not None
        ]
        if self.flavour == "make":
            return ["make", "-C", ROOT, "run", f"ARGS={' '.join(flags)}"]
        return [BIN / "egressgate", "serve", *flags, *self.arguments]

    def launch(self):
        (self.state / "proxy.json").unlink(missing_ok=True)
        environment = clean_environment(PYTHONPATH=self.folder, PYTHONUNBUFFERED=1, **self.environment)
        with (self.folder / "stdout").open("ab") as stdout, (self.folder / "stderr").open("ab") as stderr:
            if self.flavour == "make" or self._has_prelude:
                streams = {"stdout": stdout, "stderr": stderr}
                self.process = subprocess.Popen(
                    self.command(), cwd=self.folder, env=environment, process_group=0, **streams
                )
            else:
                self.process = Forked(self.command(), self.folder, environment)
        return self

    def start(self):
        self.launch()
        eventually(lambda: (self.state / "proxy.json").exists() or self.process.poll() is not None, 60)
        assert self.process.poll() is None, self.output
        found = json.loads((self.state / "proxy.json").read_text())
        self.port = int(found["listen"].rpartition(":")[2])
        self.admin_port = int(found["admin"].rpartition(":")[2])
        self.dns = found["dns"]
        self.url = f"http://127.0.0.1:{self.port}"
        return self

    def stop(self, how=signal.SIGINT):
        if self.process and self.process.poll() is None:
            send = os.killpg if self.flavour == "make" else os.kill
            send(self.process.pid, how)
            try:
                self.process.wait(PATIENCE)
            except subprocess.TimeoutExpired:
                send(self.process.pid, signal.SIGKILL)
                raise
        return self.process and self.process.returncode

    # Its client port.

    def dial(self, source="127.0.0.1"):
        sock = socket.create_connection(("127.0.0.1", self.port), PATIENCE, (source, 0))
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return sock

    def ask(self, data):
        with self.dial() as sock:
            return wire.ask(sock, data)

    def connect(self, target, *headers, source="127.0.0.1"):
        with self.dial(source) as sock:
            return wire.ask(sock, wire.request(target, None, "CONNECT", *headers))

    def get(self, host, port, path="/", *headers):
        return self.ask(wire.request(f"http://{host}:{port}{path}", f"{host}:{port}", "GET", *headers))

    def tunnel(self, host, port, *headers, source="127.0.0.1"):
        sock = self.dial(source)
        reply = wire.ask(sock, wire.request(f"{host}:{port}", f"{host}:{port}", "CONNECT", *headers))
        assert reply.status == 200, reply
        return sock

    def tls(self, host, port, inspected=False, sni=None, headers=(), alpn=()):
        """TLS that trusts one CA only, so that its success shows who signed."""
        context = ssl.create_default_context(cafile=self.ca if inspected else self.folder / "origins.pem")
        if alpn:
            context.set_alpn_protocols(alpn)
        return context.wrap_socket(self.tunnel(host, port, *headers), server_hostname=sni or host)

    @property
    def ca(self):
        return self.folder / "mitmproxy/mitmproxy-ca-cert.pem" if self.flavour == "mitmdump" else self.state / "ca.pem"

    # What it says of itself.

    @property
    def output(self):
        """A thread writes the log lines, so one may come after the reply. Wait for it, or use `stop_and_read`."""
        return (self.folder / "stdout").read_text() + (self.folder / "stderr").read_text()

    def stop_and_read(self):
        """Stop the proxy and return its whole output and audit log, to show that something is in neither."""
        self.stop()
        return self.output + self.log.read_text()

    def records(self, event="decision", **fields):
        paths = [*sorted(self.state.glob("audit.jsonl.*")), self.log]
        lines = [line for path in paths for line in path.read_text().splitlines(True) if line.endswith("\n")]
        wanted = {"event": event, **fields}.items()
        return [record for record in map(json.loads, lines) if wanted <= record.items()]

    def record(self, event="decision", **fields):
        """The one record that fits, once it is there."""
        (record,) = eventually(lambda: self.records(event, **fields))
        return record

    def admin(self, path, token=None, **params):
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        url = f"http://127.0.0.1:{self.admin_port}{path}"
        return httpx.get(url, params=params or None, headers=headers, trust_env=False, verify=False, timeout=PATIENCE)

    def call(self, route, bearer=None, method="POST", **body):
        url, headers = (
            f"http://127.0.0.1:{self.admin_port}/api/v1/{route}",
            {"Authorization": f"Bearer {bearer or self.token}"},
        )
        return httpx.request(method, url, json=body, headers=headers, trust_env=False, verify=False, timeout=PATIENCE)

    def login(self, agent, **more):
        """The header of a new token for this agent."""
        issued = self.call("tokens", agent=agent, principal="someone@corp.example", **more).json()
        return wire.basic(agent, issued["token"])

    def waiting(self, count=1):
        """The pending approvals, once this many clients wait on them."""

        def listed():
            entries = self.call("approvals", method="GET").json()["approvals"]
            return sum(entry["waiting"] for entry in entries) == count and [entries]

        return eventually(listed)[0]

    def cli(self, *arguments):
        return egressgate(*arguments, "--state-dir", self.state)

    @property
    def token(self):
        return (self.state / "admin-token").read_text().strip()

    def samples(self):
        families = text_string_to_metric_families(self.admin("/metrics").text)
        return [sample for family in families for sample in family.samples]

    def metric(self, name, **labels):
        return sum(s.value for s in self.samples() if s.name == name and labels.items() <= s.labels.items())

    def sockets(self):
        folder = Path(f"/proc/{self.process.pid}/fd")
        return sum("socket:" in os.path.realpath(link) for link in folder.iterdir())

    def peak_memory(self):
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) * 1024

    def reload(self, text):
        """Save a new policy, and wait until it has been loaded or rejected."""
        before = len(self.records("policy"))
        self.policy.write_text(text)
        return eventually(lambda: self.records("policy")[before:])[-1]
