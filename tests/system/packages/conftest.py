"""A real package manager, a proxy and a local registry, in a namespace with no way out."""

import json
import secrets
import signal
from datetime import UTC, datetime

import pytest

from tests.lab import advisories
from tests.lab.package_managers import MANAGERS
from tests.lab.process import policy_text
from tests.lab.registries import DAY, FILES, HOUR
from tests.lab.waiting import eventually

OSV_NAMES = {"pypi": "PyPI", "npm": "npm", "cargo": advisories.RUST, "go": "Go"}
ADVISORY = "MAL-2027-10"
ASK_THE_INDEX = ("poetry", "cargo")
"""Their lock files have no addresses, so they look a locked version up in the index, where it is hidden."""


def listing(ecosystem, *files):
    """Return an archive of OSV records, which list the releases of these files. The first is `ADVISORY`."""
    return advisories.zipped(
        advisories.record(
            file.name, file.version.removeprefix("v"), id=f"MAL-2027-{number}", ecosystem=OSV_NAMES[ecosystem]
        )
        for number, file in enumerate(files, 10)
    )


def day_of_age(file, min_age=3 * DAY):
    return f"{datetime.fromtimestamp(file.published + min_age, UTC):%Y-%m-%d}"


class Site:
    """The project needs `sample`, whose release `old` is a month old, and whose release `new` is an hour old.

    The proxy starts with a rule that only inspects, as before anyone thought of packages.
    """

    def __init__(self, proxy, registry, manager, folder):
        self.proxy, self.registry, self.is_go = proxy, registry, registry.ecosystem == "go"
        self.client = manager(folder, registry, json.loads(proxy.cli("env", "--json").stdout))
        self.old, self.new = self.add("sample", "1.0.0"), self.add("sample", "1.1.0", HOUR)
        self.name, self.more_keys = self.old.name, {}
        self.client.require(self.name)

    def add(self, word, number, *arguments, **options):
        return self.registry.add(self.client.name_of(word), self.client.version_of(number), *arguments, **options)

    def enforce(self, malicious=(), **keys):
        """Put a `packages` rule in force, and forget what the registry has seen so far."""
        if malicious:
            keys["advisories"] = ["malicious.zip"]
            (self.proxy.folder / "malicious.zip").write_bytes(listing(self.registry.ecosystem, *malicious))
        before = len(self.proxy.records("policy"))
        self.proxy.policy.write_text(policy_text([self.registry.rule(**keys) | self.more_keys]))
        self.proxy.process.send_signal(signal.SIGHUP)
        assert "error" not in eventually(lambda: self.proxy.records("policy")[before:])[-1], self.proxy.output
        self.registry.forget()

    def restart(self):
        """The new proxy knows no dates."""
        self.proxy.stop()
        self.proxy.settings["listen"] = f"127.0.0.1:{self.proxy.port}"
        self.proxy.start()

    def hold_back_the_new(self, *malicious, **keys):
        """Go has no minimum age, so there an advisory lists it."""
        self.enforce([self.new, *malicious], **keys) if self.is_go else self.enforce(malicious, min_age="3d", **keys)

    def is_refused_the_new(self, outcome):
        why = ("package_malicious", ADVISORY) if self.is_go else ("package_too_new", day_of_age(self.new))
        outcome.failed(f"{self.name}@{self.new.version}", *why)
        assert (self.new in self.registry.downloads, self.client.installed()) == (False, {})

    def has(self, *files):
        normalise = self.registry.normalise
        installed = {normalise(name): version for name, version in self.client.installed().items()}
        assert installed == {normalise(file.name): file.version for file in files}

    def refusals(self):
        return {(record.get("operation"), record["reason"]) for record in self.proxy.records(verdict="deny")}


@pytest.fixture
def site_for(namespace, prepare, registry, tmp_path):
    def site_for(manager, secret=None, **options):
        if secret:
            options["login"] = f"Bearer {secret}"
        origin = registry(MANAGERS[manager].kind, port=443, **options)
        more_keys = {"credential": {"secret": "mirror"}} if secret else {}
        proxy = prepare([origin.plain_rule() | more_keys])
        if secret:
            proxy.state.mkdir(mode=0o700)
            (proxy.state / "secrets.yaml").write_text("secrets: {mirror: {env: MIRROR_TOKEN}}\n")
            proxy.environment["MIRROR_TOKEN"] = secret
        site = Site(proxy.start(), origin, MANAGERS[manager], tmp_path)
        site.more_keys = more_keys
        proxies.append(proxy)
        return site

    proxies = []
    yield site_for
    # A client that failed for this reason would pass for one that was refused.
    assert [proxy.output for proxy in proxies if proxy.records(reason="internal_error")] == []


@pytest.fixture
def site(site_for, manager):
    """As at the public registries, only npm and Go have their files on the index's host."""
    return site_for(manager, files_host=None if manager in ("npm", "pnpm", "go") else FILES)


@pytest.fixture
def mirror(site_for, manager):
    return site_for(
        manager, secret=secrets.token_hex(20), prefix="/repository/all", files_host=FILES, redirects=manager == "go"
    )


def each_of(*managers, but=()):
    return pytest.mark.parametrize("manager", [name for name in managers or MANAGERS if name not in but])
