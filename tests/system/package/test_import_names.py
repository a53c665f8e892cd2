"""An installation takes only the name `egressgate`, and the path that `addon-path` prints works."""

from pathlib import Path

import pytest

from tests.lab.process import ADDON, Proxy, policy_text, rule
from tests.system.package.installing import Installation, succeed


def evaluate(installation, expression, cwd):
    code = f"from importlib import import_module; from importlib.util import find_spec; print({expression})"
    return succeed(installation.python, "-c", code, cwd=cwd).strip()


class InstalledMitmdump(Proxy):
    def __init__(self, installation, addon, folder, **settings):
        super().__init__(folder, "mitmdump", prelude="# With a prelude it is started afresh.", **settings)
        self._mitmdump, self._addon = installation.folder / "bin/mitmdump", addon

    def command(self):
        return [self._mitmdump, *(self._addon if word == ADDON else word for word in super().command()[1:])]


@pytest.fixture
def assert_enforces(tmp_path, dns, web, cleanup):
    def check(installation, addon):
        origin = web()
        proxy = InstalledMitmdump(installation, addon, tmp_path, resolver=dns.address, hosts_file="/dev/null")
        proxy.policy.write_text(policy_text([rule("a.test", origin.port)]))
        cleanup.callback(proxy.stop)
        proxy.start()
        assert (proxy.get("b.test", origin.port).status, len(origin.requests)) == (403, 0)
        assert (proxy.get("a.test", origin.port).status, len(origin.requests)) == (200, 1)

    return check


def test_the_path_that_addon_path_prints_works(from_wheel, assert_enforces, tmp_path):
    assert_enforces(from_wheel, succeed(from_wheel.command, "addon-path", cwd=tmp_path).strip())


def test_an_installation_leaves_the_names_of_its_folders_free(from_wheel, tmp_path):
    assert (
        evaluate(from_wheel, "*filter(find_spec, ['egressgate', 'proxy', 'netpolicy'])", cwd=tmp_path) == "egressgate"
    )


@pytest.mark.long
def test_an_editable_install_offers_only_the_package(folder, repository, assert_enforces, tmp_path):
    installed = Installation(tmp_path / "installed", f"--editable={repository}", folder / "cache")
    names = ["egressgate", "proxy", "netpolicy", "tests", "bench", "compose", "scripts"]
    assert evaluate(installed, f"*filter(find_spec, {names})", cwd=tmp_path) == "egressgate"
    data = evaluate(installed, "import_module('egressgate.netpolicy.package_data').data_path('compose')", cwd=tmp_path)
    assert Path(data) == repository / "compose"
    addon = Path(succeed(installed.command, "addon-path", cwd=tmp_path).strip())
    assert addon.samefile(repository / "proxy/script/egressgate_addon.py")
    assert_enforces(installed, addon)
