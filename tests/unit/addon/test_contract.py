"""What proxy/addon relies on in mitmproxy."""

import inspect
import re
import tomllib
from types import SimpleNamespace

from mitmproxy import hooks, version
from mitmproxy.addonmanager import Loader
from mitmproxy.addons.tlsconfig import TlsConfig
from mitmproxy.options import Options
from mitmproxy.proxy import mode_servers
from packaging.requirements import Requirement

from egressgate.proxy.addon import hooks as our_hooks
from egressgate.proxy.addon import script
from egressgate.proxy.server import standalone
from tests.lab.process import ROOT


def test_the_version_under_test_is_in_the_range():
    dependencies = map(Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])
    (ours,) = (each for each in dependencies if each.name == "mitmproxy")
    assert version.VERSION in ours.specifier
    (oldest,) = (each.version for each in ours.specifier if each.operator == ">=")
    assert f"\nmitmproxy=={oldest} " in (ROOT / "requirements/oldest.lock").read_text()


def test_the_hooks_that_we_call_exist():
    assert {*our_hooks._HOOKS, *our_hooks._TLS_HOOKS} <= hooks.all_hooks.keys()


def test_the_method_that_we_replace_exists():
    assert inspect.iscoroutinefunction(mode_servers.ProxyConnectionHandler.handle_client)


def test_we_subclass_nothing_of_it():
    def subclasses(base):
        for each in type.__subclasses__(base):
            yield each
            yield from subclasses(each)

    assert standalone.Standalone  # It imports all of the addon.
    ours = [each for each in subclasses(object) if str(each.__module__).startswith("egressgate")]
    assert [each for each in ours for base in each.__bases__ if base.__module__.startswith("mitmproxy")] == []


def test_we_know_each_of_its_tls_options():
    """A new one must be honoured in addon/tls.py or refused in addon/script.py, and then be listed here."""
    options = Options()
    TlsConfig().load(Loader(SimpleNamespace(options=options)))
    sides = ("ciphers_{}", "tls_ecdh_curve_{}", "tls_version_{}_min", "tls_version_{}_max")
    known = {name.format(side) for name in sides for side in ("client", "server")} | script._UNHONOURED.keys()
    known |= {"certs", "cert_passphrase", "client_certs", "upstream_cert"}
    known |= {"ssl_verify_upstream_trusted_ca", "ssl_verify_upstream_trusted_confdir"}
    assert {name for name in options.keys() if re.search("tls|ssl|cert|cipher", name)} <= known  # noqa: SIM118
