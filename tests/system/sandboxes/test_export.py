"""A sandbox that is a process runs on the operator's machine, beside the variables and the key of export."""

import secrets
from contextlib import closing

from egressgate.proxy.audit.export.webhook import new_key
from tests.lab.collector import Collector
from tests.lab.hook import Hook


def test_it_sees_no_credential_and_its_own_proxy_exports_nothing(user, cleanup):
    collector, hook = cleanup.enter_context(closing(Collector())), cleanup.enter_context(closing(Hook()))
    token, key = secrets.token_hex(), new_key().decode().strip()
    (work := user.folder / "work").mkdir()
    (work / "webhook.key").write_text(key)
    (work / "notes.txt").write_text("harmless")
    user.environment |= collector.environment | {
        "OTEL_EXPORTER_OTLP_HEADERS": f"x-key={token}",
        "EGRESSGATE_WEBHOOK": hook.url,
        "EGRESSGATE_WEBHOOK_KEY_FILE": str(work / "webhook.key"),
    }
    run = ("run", "--backend", "process", "--workspace", "work")
    result = user.egressgate(*run, "--", "sh", "-c", "env; cat notes.txt webhook.key")
    seen = result.stdout
    assert "left out: webhook.key (a secret of the proxy's)" in result.stderr
    assert ["harmless" in seen, "HTTPS_PROXY" in seen] == [True, True]
    assert [token in seen, key in seen, hook.url in seen, collector.connections] == [False, False, False, 0]
