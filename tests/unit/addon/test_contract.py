"""What proxy/addon relies on in mitmproxy."""

import inspect
import tomllib

from h2.connection import H2Connection
from mitmproxy import hooks, version
from mitmproxy.addons.tlsconfig import TlsConfig
from mitmproxy.proxy import mode_servers
from mitmproxy.proxy.layers.tls import TLSLayer
from packaging.requirements import Requirement

from egressgate.proxy.addon import hooks as our_hooks
from egressgate.proxy.addon import tls
from egressgate.proxy.server import standalone
from tests.lab.process import ROOT


def test_the_version_under_test_is_in_the_range():
    dependencies = map(Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])
    (ours,) = (each for each in dependencies if each.name == "mitmproxy")
    assert version.VERSION in ours.specifier
    (oldest,) = (each.version for each in ours.specifier if each.operator == ">=")
    assert f"\nmitmproxy=={oldest} " in (ROOT / "requirements/oldest.lock").read_text()


def test_the_hooks_that_we_call_exist():
    assert set(our_hooks._HOOKS) <= hooks.all_hooks.keys()


def test_the_methods_that_we_replace_exist():
    replaced = [
        (mode_servers.ProxyConnectionHandler, "handle_client"),
        (H2Connection, "_receive_goaway_frame"),
        (TlsConfig, "configure"),
        (TlsConfig, "get_cert"),
    ]
    assert [name for owner, name in replaced if not callable(getattr(owner, name, None))] == []


def test_an_alert_after_the_handshake_is_logged_in_the_words_that_we_look_for():
    assert f'f"{tls._ERROR_PREFIX}{{e}}"' in inspect.getsource(TLSLayer.receive_data)


def test_we_subclass_only_its_layer_interface_and_its_tls_addon():
    def subclasses(base):
        for each in type.__subclasses__(base):
            yield each
            yield from subclasses(each)

    assert standalone.Standalone  # It imports all of the addon.
    ours = [each for each in subclasses(object) if str(each.__module__).startswith("egressgate")]
    bases = {base for each in ours for base in each.__bases__ if base.__module__.startswith("mitmproxy")}
    assert {base.__name__ for base in bases} == {"Layer", "Command", "TlsConfig"}
