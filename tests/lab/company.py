"""A proxy for three teams, and their agents' traffic."""

import yaml

from tests.lab import wire
from tests.lab.origins import server_context
from tests.lab.process import policy_text, rule


class Company:
    """The team `web` is in report mode. Every name leads to one of two origins on loopback."""

    def __init__(self, prepare, web, **settings):
        self.origin, self.vault = web(), web(tls=server_context("hub.example"))
        port = self.origin.port
        files = {
            "ml": [
                rule("*.store.example", port, id="store", purpose="Checkpoints"),
                rule("hub.example", self.vault.port, id="hub", credential={"secret": "hub"}),
            ],
            "web": [
                {
                    "id": "cdn",
                    "hosts": ["js.cdn.example", "css.cdn.example"],
                    "port": port,
                    "resolves_to": ["127.0.0.0/8"],
                }
            ],
            "ops": [rule("deploy.example", port, id="deploy", approval="required", purpose="Releases")],
        }
        teams = [
            {
                "name": name,
                "agents": [f"{name}-*"],
                "file": f"{name}.yaml",
                "owner": f"#{name}-team",
                "resolves_to": ["127.0.0.0/8"],
            }
            for name in files
        ]
        teams[0]["secrets"], teams[1]["mode"] = ["hub"], "report"
        allows = [
            rule("model.example", port, id="model", owner="#platform"),
            rule("git.example", port, id="git", agents=["ml-*", "ci-*"]),
        ]
        self.proxy = proxy = prepare(text=policy_text(allows, ["paste.example"], teams=teams), **settings)
        for name, rules in files.items():
            (proxy.folder / f"{name}.yaml").write_text(yaml.safe_dump({"egress": {"allow": rules}}))
        proxy.settings["secrets"], proxy.environment["HUB"] = proxy.folder / "secrets.yaml", "plain-words"
        proxy.settings["secrets"].write_text("secrets: {hub: {env: HUB, hosts: [hub.example]}}")
        proxy.start()
        self._logins = {}

    def login(self, agent):
        """The header of the agent's one token. An agent named ml-1 acts for ml@corp.example."""
        if agent not in self._logins:
            issued = self.proxy.call("tokens", agent=agent, principal=f"{agent.split('-')[0]}@corp.example").json()
            self._logins[agent] = wire.basic(agent, issued["token"])
        return self._logins[agent]

    def admin(self, *scopes):
        """A new admin token."""
        name = f"person-{len(self.proxy.records('token'))}"
        return self.proxy.call("admins", name=name, scopes=scopes).json()["token"]

    def request(self, agent, host, method="GET", path="/", size=0):
        place = f"{host}:{self.origin.port}"
        head = wire.request(f"http://{place}{path}", place, method, self.login(agent), f"Content-Length: {size}")
        return head + bytes(size)

    def get(self, agent, host):
        return self.proxy.ask(self.request(agent, host))

    def upload(self, agent, host, size):
        assert self.proxy.ask(self.request(agent, host, "POST", size=size)).status == 200

    def use_credential(self, agent):
        with self.proxy.tls("hub.example", self.vault.port, inspected=True, headers=[self.login(agent)]) as sock:
            assert wire.ask(sock, wire.request("/", f"hub.example:{self.vault.port}")).status == 200
