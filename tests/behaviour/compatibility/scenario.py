"""A day's work with a proxy, as a user's program would do it. It fills the store, the audit log and every metric.

Each release is recorded doing this, and today's code must answer with all that the release did. So only add to it.
"""

import hashlib
import json
import shutil
from contextlib import closing
from pathlib import Path

import httpx
from dnslib import DNSRecord
from prometheus_client.parser import text_string_to_metric_families

from tests.behaviour.compatibility import surface
from tests.lab import wire
from tests.lab.origins import Tcp, echo, server_context
from tests.lab.process import egressgate
from tests.lab.waiting import PATIENCE, eventually

INPUTS = Path(__file__).with_name("inputs")
RELEASES = Path(__file__).with_name("releases")
INSPECTED = ("env.test", "file.test", "command.test", "elsewhere.test")
BOUND_ADDRESS = "127.0.0.7"
_MONTH = 30 * 86400


def derived(words):
    """Return the bytes that replace randomness in a recorded token or key, so that no file has to hold one."""
    return hashlib.sha256(words.encode()).hexdigest()[:48]


class Upstream(Tcp):
    """A corporate proxy that plays every origin itself, so that the recorded policy needs no port of this run."""

    def __init__(self):
        self.heads = []
        super().__init__(self._play)

    def _play(self, sock):
        host = wire.read_head(sock).split()[1].decode().partition(":")[0]
        sock.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
        if host not in INSPECTED:
            return echo(sock)
        with server_context(host).wrap_socket(sock, server_side=True) as secure:
            self.heads.append(wire.read_head(secure).decode())
            return secure.sendall(b"HTTP/1.1 204 No Content\r\n\r\n")


def configure(proxy, inputs, upstream):
    proxy.state.mkdir(0o700, exist_ok=True)
    shutil.copy(inputs / "egress.yaml", proxy.policy)
    shutil.copy(inputs / "secrets.yaml", proxy.state)
    (proxy.state / "word.txt").write_text("banana\n")
    proxy.environment["WORD"] = "apple"
    proxy.settings |= {"policy": "egress.yaml", "instance": "recorded", "upstream": f"http://127.0.0.1:{upstream.port}"}
    return proxy


def fetch(proxy, host):
    with proxy.tls(host, 443, inspected=True) as sock:
        return wire.ask(sock, wire.request("/path", host))


class Scenario:
    def __init__(self, proxy, root):
        """`root` is the checkout whose code the proxy runs."""
        self.proxy, self.root = proxy, root
        self.tokens, self.routes = {}, set()

    def run(self):
        """Return the routes, metrics and audit fields that were seen. The proxy is left running."""
        self.proxy.settings |= {"dns_listen": "127.0.0.1:0", "audit_paths": True, "audit_max_size": "4KiB"}
        with closing(Upstream()) as upstream:
            configure(self.proxy, INPUTS, upstream).start()
            self._govern()
            self._send_traffic()
            self._approve()
            self._report_faults()
            self._read()
            families = list(text_string_to_metric_families(self.proxy.admin("/metrics").text))
        paths = self.proxy.state.glob("audit.jsonl*")
        records = [json.loads(line) for path in paths for line in path.read_text().splitlines()]
        return {
            "routes": self.routes,
            "metrics": {line for family in families for line in _describe_metric(family)},
            "audit": {line for record in records for line in surface.shape(record["event"], record)},
        }

    def call(self, method, route, *, id="", **body):
        path = f"/api/v1/{route}"
        url, headers = (
            f"http://127.0.0.1:{self.proxy.admin_port}{path}",
            {"Authorization": f"Bearer {self.proxy.token}"},
        )
        options = {"json": body if method == "POST" else None, "trust_env": False, "verify": False, "timeout": PATIENCE}
        reply = httpx.request(method, url.replace("ID", id), headers=headers, **options)
        assert reply.is_success, (method, route, reply.text)
        self.routes.update(surface.shape(f"{method} {path} {reply.status_code} ", reply.json()))
        return reply.json()

    def login(self, agent):
        return wire.basic(agent, self.tokens[agent])

    def _make(self, route, holder, **body):
        (self.proxy.folder / "holder").write_text(holder)  # While a release is recorded, the token derives from this.
        self.tokens[holder] = self.call("POST", route, **body)["token"]

    def _govern(self):
        agents = {"ci-1": {"container": "box"}, "ci-narrow": {"rules": ["open"]}, "ci-revoked": {}, "ci-halted": {}}
        agents["ci-one-host"] = {"only_hosts": ["open.test"]}
        if "store" not in self.proxy.settings:
            agents["ci-bound"] = {"address": BOUND_ADDRESS}
        for agent, more in agents.items():
            self._make("tokens", agent, agent=agent, principal="someone@corp.example", ttl=_MONTH, **more)
        self.call("POST", "tokens/revoke", token=self.tokens["ci-revoked"], release=False)
        for name in ("reader", "removed"):
            self._make("admins", name, name=name, scopes=["read", "approve", "issue:ci-*"])
        self.call("DELETE", "admins/ID", id="removed")
        for route, agent in (("halts", "ci-halt*"), ("halts", "ci-1"), ("halts/lift", "ci-1")):
            self.call("POST", route, agent=agent)
        self.call("POST", "halts", agent="ci-1", host=".halted.test")
        self.call("POST", "taints", agent="ci-tainted", taints=[{"name": "private"}])
        self._make("admins", "lead", name="lead", scopes=["read:ci-*", "halt:ci-*"])

    def _send_traffic(self):
        proxy = self.proxy
        for host in ("open.test", "agents.test", "counted.test"):
            with proxy.tunnel(host, 443, self.login("ci-1")) as sock:
                assert wire.echoes(sock)
        with proxy.tunnel("metered.test", 443, self.login("ci-1")) as sock:
            sock.sendall(bytes(2048))
            wire.read_to_end(sock)
        assert fetch(proxy, "env.test").status == 204
        for host in ("other.test", "a.denied.test", "agents.test", "0.0.0.0"):
            assert proxy.connect(f"{host}:443").status == 403
        DNSRecord.question("other.test").send("127.0.0.1", int(proxy.dns.rpartition(":")[2]), timeout=PATIENCE)

    def _approve(self):
        for answer, body, status in (("deny", {}, 403), ("approve", {"seconds": _MONTH}, 200)):
            with self.proxy.dial() as sock:
                sock.sendall(wire.request("deploy.test:443", None, "CONNECT", self.login("ci-1")))
                self.proxy.waiting()
                (entry,) = self.call("GET", "approvals")["approvals"]
                self.call("POST", f"approvals/ID/{answer}", id=entry["id"], **body)
                assert wire.read_reply(sock).status == status
        eventually(lambda: self.proxy.records("close", host="deploy.test"))

    def _report_faults(self):
        drift = {"kind": "rules_missing", "detail": "The chain is gone."}
        seen = [{"drift": drift, "repaired": True, "time": "2100-01-01T00:00:00Z"}]
        self.call("POST", "firewall", bridge="br0", proxy="10.9.0.2:3128", drift=[drift], sightings=seen, dropped=1)
        text = self.proxy.policy.read_text()
        assert self.proxy.reload("egress: {default: allow}")["action"] == "rejected"
        assert self.proxy.reload(text + "    - more.test\n")["action"] == "loaded"

    def _read(self):
        for route in (
            *("whoami", "policy", "firewall", "tokens", "halts", "admins", "sandbox?agent=ci-1", "decisions?limit=100"),
            *("explain?target=open.test:443&agent=ci-1&method=GET&address=10.0.0.1", "traffic?span=5m"),
            "records?since=1h&limit=100&agent=ci-1&client=127.0.0.1&verdict=allow&reason=allowed",
            *("records/summary?since=1h&top=10", "records/export?since=1h&host=open.test&event=decision&format=json"),
            *("activity?q=test&verdict=deny&limit=100", "refused?limit=100", "rules?q=test&order=most_used&limit=100"),
        ):
            self.call("GET", route)
        options = {"headers": {"Authorization": f"Bearer {self.proxy.token}"}, "trust_env": False, "verify": False}
        for path in ("/", "/metrics", "/healthz", "/readyz", "/api/v1/decisions/live"):
            with httpx.stream("GET", f"http://127.0.0.1:{self.proxy.admin_port}{path}", **options) as reply:
                self.routes.add(f"GET {path} {reply.status_code} {reply.headers['content-type'].partition(';')[0]}")

    def command_outputs(self):
        """Yield the exit status and the fields of the commands that print JSON of their own making."""
        for command in (
            *("check", "explain other.test", "diff egress.yaml next.yaml"),
            *("learn state/audit.jsonl", "audit report state/audit.jsonl", "audit verify state/audit.jsonl"),
        ):
            shutil.copy(INPUTS / "egress.yaml", self.proxy.folder / "next.yaml")
            result = egressgate(*command.split(), "--json", cwd=self.proxy.folder, PYTHONPATH=self.root)
            yield from surface.shape(f"{command} --json exits {result.returncode} ", json.loads(result.stdout))


def _describe_metric(family):
    for sample in family.samples if family.name.startswith("egress_") else ():
        yield f"{sample.name} {family.type}"
        yield from (f"{sample.name} by {label}" for label in sample.labels)
