"""What `up` and `doctor` say of the stack's settings for export. Nothing is started."""

from pathlib import PurePath

import pytest

from egressgate.netpolicy.checks.proxy_container import Bind, ProxyContainer, check_settings
from egressgate.netpolicy.findings import CheckFailed, CheckWarning
from egressgate.proxy.common.state import StateDir

ENDPOINT, GENERAL = "OTEL_EXPORTER_OTLP_LOGS_ENDPOINT", "OTEL_EXPORTER_OTLP_ENDPOINT"


@pytest.fixture
def check(tmp_path, monkeypatch):
    monkeypatch.setenv(ENDPOINT, "http://otel.test:4318")
    monkeypatch.delenv("OTEL_LOGS_EXPORTER", raising=False)
    binds = [Bind(tmp_path, PurePath("/policy"), True), Bind(tmp_path / "state", PurePath("/state"), False)]
    return lambda given: check_settings(ProxyContainer(given, binds, None, True), StateDir(tmp_path / "state"))


@pytest.mark.parametrize(
    ("given", "kind", "words"),
    [
        ({ENDPOINT: "otel.test:4317"}, CheckFailed, f"proxy.env: Bad value for {ENDPOINT}"),
        ({"EGRESSGATE_OCSF_FILE": "/policy/a"}, CheckFailed, "cannot write its OCSF events"),
        ({ENDPOINT: "http://localhost:4318"}, CheckWarning, "the collector is at localhost.*host.docker.internal"),
        ({"EGRESSGATE_WEBHOOK": "http://[::1]:8000/"}, CheckWarning, "the webhook is at ::1"),
        ({ENDPOINT: "http://127.0.0.1:4318"}, CheckWarning, "the collector is at 127.0.0.1"),
        ({GENERAL: "http://otel.test:4318"}, CheckWarning, "nothing in it asks.*Add EGRESSGATE_OTLP=on"),
        ({}, CheckWarning, f"{ENDPOINT} is set in this shell, but the proxy reads only"),
    ],
)
def test_what_would_keep_export_from_working_is_named(check, given, kind, words):
    with pytest.raises(CheckFailed, match=words) as caught:
        check(given)
    assert caught.type is kind


@pytest.mark.parametrize(
    "given", [{ENDPOINT: "http://host.docker.internal:4318"}, {ENDPOINT: "nonsense", "EGRESSGATE_OTLP": "off"}]
)
def test_sound_settings_pass(check, given):
    assert check(given | {"EGRESSGATE_OCSF_FILE": "/state/ocsf.jsonl"}) == "the defaults"


def test_the_files_that_export_reads_are_among_the_proxys_inputs():
    given = {"OTEL_EXPORTER_OTLP_CERTIFICATE": "/state/a", "EGRESSGATE_WEBHOOK_KEY_FILE": "/state/b"}
    assert {name: str(path) for name, path in ProxyContainer(given, [], None, True).inputs()} == given
