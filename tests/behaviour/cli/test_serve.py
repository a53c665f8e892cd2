import re
import ssl

import pytest
from cryptography import x509

from egressgate.proxy.audit.export.supervisor import ExportMetrics
from egressgate.proxy.server.settings import flag
from egressgate.proxy.telemetry.metrics import Metrics
from tests.lab import wire
from tests.lab.origins import server_context
from tests.lab.process import ROOT, egressgate, rule


def test_a_bad_policy_never_opens_a_port(prepare):
    spy = "import sys; sys.addaudithook(lambda event, args: event == 'socket.bind' and args[1][1] and print('bound'))"
    proxy = prepare(text="egress: {default: allow}", prelude=spy, listen="127.0.0.1:1", admin="127.0.0.1:2").launch()
    assert proxy.process.wait(60) == 2
    assert "bound" not in proxy.output
    assert not proxy.state.exists()


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"listen": "3128"}, "Bad value for --listen"),
        ({"idle_timeout": "soon"}, "30s, 15m or 2h"),
        ({"max_head": "0"}, "above zero"),
        ({"resolver": "dns.test"}, "an IP address is needed"),
        ({"audit_log": "-"}, "--audit-stdout"),
        ({"audit_log": "/dev/null"}, "not a regular file"),
        ({"audit_key_file": "/dev/null"}, "shorter than 16 bytes"),
        ({"admin_token_file": "/dev/null"}, "at least 16"),
        ({"origin_ca": "/dev/null"}, "holds no certificate"),
        ({"state_dir": "/dev/null/state"}, "--state-dir"),
    ],
    ids=str,
)
def test_a_bad_setting_names_its_fix(prepare, setting, message):
    proxy = prepare(**setting).launch()
    assert (proxy.process.wait(60), message in proxy.output, "Traceback" in proxy.output) == (2, True, False)


@pytest.mark.parametrize("name", ["listen", "admin"])
def test_a_port_in_use_names_its_flag(prepare, tcp, name):
    proxy = prepare(**{name: f"127.0.0.1:{tcp().port}"}).launch()
    assert proxy.process.wait(60) == 2
    assert f"Address already in use. Choose another address with --{name}." in proxy.output


def test_settings_are_variables_too(tmp_path):
    for variable, value in (("MAX_HEAD", "big"), ("RESOLVER", "127.0.0.1,nope"), ("AUDIT_PATHS", "perhaps")):
        result = egressgate("serve", cwd=tmp_path, **{f"EGRESSGATE_{variable}": value})
        assert (result.returncode, flag(variable.lower()) in result.stderr) == (2, True)


def test_each_deployment_signs_with_its_own_private_ca(start, web, tmp_path):
    origin, keys = web(tls=server_context("allowed.test")), tmp_path / "session-keys"
    prelude = f"import os; os.environ['SSLKEYLOGFILE'] = {str(keys)!r}"
    first, second = (start([rule("allowed.test", origin.port, inspect=True)], prelude=prelude) for _ in range(2))
    with first.tls("allowed.test", origin.port, inspected=True) as sock:
        assert wire.ask(sock, wire.request("/", "allowed.test")).status == 200
        leaf = x509.load_der_x509_certificate(sock.getpeercert(True))
    leaf.verify_directly_issued_by(x509.load_pem_x509_certificate(first.ca.read_bytes()))
    trusting_the_other = ssl.create_default_context(cafile=second.ca)
    with pytest.raises(ssl.SSLCertVerificationError):
        trusting_the_other.wrap_socket(first.tunnel("allowed.test", origin.port), server_hostname="allowed.test")
    assert first.record("close", reason="ca_not_trusted")
    key = first.state / "ca.key"
    assert (key.stat().st_mode & 0o777, b"PRIVATE" in first.ca.read_bytes(), keys.exists()) == (0o600, False, False)
    first.stop()
    key.chmod(0o644)
    assert first.launch().process.wait(60) == 2
    assert "chmod 600" in first.output


def test_the_docs_list_every_metric():
    ExportMetrics(registry := Metrics().registry)
    families = [family for family in registry.collect() if family.name.startswith("egress_")]
    names = {family.name + "_total" * (family.type == "counter") for family in families}
    assert set(re.findall(r"^\| `(egress_\w+)", (ROOT / "docs/monitoring.md").read_text(), re.M)) == names
