"""Someone who works with the tests' Docker engine, and the stack that they have brought up."""

import os
import shutil
import subprocess

import httpx

from egressgate.netpolicy.docker.network import find_network
from egressgate.netpolicy.firewall.backend import Tables, choose_backend
from egressgate.netpolicy.firewall.firewall import Firewall
from tests.lab import image
from tests.lab.engine import USER
from tests.lab.needs import unavailable
from tests.lab.process import BIN, ROOT, Proxy, clean_environment
from tests.lab.waiting import eventually

ORIGIN = {"host": "origin", "port": 8000, "protocol": "web", "resolves_to": ["10.213.0.0/16"]}
OUTSIDE = "10.8.0.2"


class Project:
    """A folder, and someone who works in it with Docker but without root."""

    def __init__(self, engine, name):
        self.engine, self.folder = engine, engine.folder / name
        self.folder.mkdir()
        os.chown(self.folder, USER, USER)
        self.environment = clean_environment(
            DOCKER_HOST=engine.url,
            HOME=engine.folder / "home",
            EGRESSGATE_BASE_IMAGE=image.BASE,
            EGRESSGATE_IMAGE=image.BASE,
        )
        self.log = self.folder / ".egressgate/audit.jsonl"

    def command(self, *words, root=False):
        # The Python under test may lie in root's home, so this user may read anything. It can change nothing more.
        user = [f"--reuid={USER}", f"--regid={USER}", "--clear-groups"]
        reading = ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]
        return [*([] if root else ["setpriv", *user, *reading]), *map(str, words)]

    def run(self, *words, root=False, input="", **environment):
        with self.engine.host.entered():
            return subprocess.run(
                self.command(*words, root=root),
                cwd=self.folder,
                env=self.environment | environment,
                input=input,
                capture_output=True,
                text=True,
                timeout=300,
            )

    def use_compose_plugin(self):
        """Today's Compose, which .ci/run installs. Otherwise the machine's docker-compose is used."""
        if not (plugin := ROOT / ".venv/compose/bin/docker-compose").exists():
            unavailable(f"there is no {plugin}: see .ci/run")
        (self.folder / "docker/cli-plugins").mkdir(parents=True)
        os.chown(self.folder / "docker", USER, USER)
        shutil.copy(plugin, self.folder / "docker/cli-plugins")
        self.environment["DOCKER_CONFIG"] = str(self.folder / "docker")

    def egressgate(self, *words, **options):
        return self.run(BIN / "egressgate", *words, **options)

    def ok(self, *words, **options):
        result = self.egressgate(*words, **options)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout


class Stack(Project):
    records = Proxy.records
    record = Proxy.record

    @property
    def state(self):
        return self.log.parent

    def service(self, name):
        labels = ["egressgate.stack=egressgate", f"com.docker.compose.service=egressgate-{name}"]
        (container,) = self.engine.client.containers.list(all=True, filters={"label": labels})
        return container

    @property
    def firewall(self):
        return Firewall(find_network(self.engine.client, "egressgate").fence, choose_backend(Tables.AUTO))

    def settle(self):
        def vouched():
            try:
                return 'egress_firewall_ok{bridge="eg-egressgate"} 1' in self.metrics()
            except httpx.TransportError:
                return False

        eventually(lambda: vouched() and not self.firewall.survey().drift, 60)

    def metrics(self):
        return httpx.get("http://127.0.0.1:9128/metrics", trust_env=False, verify=False).text
