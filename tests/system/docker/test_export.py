"""Export and the webhook in the stack that `up` starts."""

import secrets
from contextlib import closing

import pytest
from standardwebhooks import Webhook

from tests.lab import ocsf
from tests.lab.collector import Collector
from tests.lab.hook import Hook
from tests.lab.origins import CA, server_context
from tests.lab.process import policy_text
from tests.lab.stack import OUTSIDE
from tests.lab.waiting import eventually


@pytest.mark.long
def test_the_settings_reach_the_proxy_and_no_secret_reaches_a_sandbox(stack, project, outside, cleanup):
    with outside.namespace.entered():
        collector = cleanup.enter_context(closing(Collector(host=OUTSIDE, tls=server_context(OUTSIDE))))
        hook = cleanup.enter_context(closing(Hook(host=OUTSIDE)))
    (project.folder / "egress.yaml").write_text(policy_text())
    project.run("mkdir", ".egressgate")
    state, token = project.folder / ".egressgate", secrets.token_hex()
    CA.cert_pem.write_to_path(project.folder / "ca.pem")
    settings = {
        "EGRESSGATE_OTLP": "on",
        "OTEL_EXPORTER_OTLP_ENDPOINT": f"https://{OUTSIDE}:{collector.port}",
        "OTEL_EXPORTER_OTLP_HEADERS": f"Authorization=Bearer%20{token}",
        "OTEL_EXPORTER_OTLP_CERTIFICATE": "/policy/ca.pem",
        "EGRESSGATE_WEBHOOK": f"http://{OUTSIDE}:{hook.port}/",
        "EGRESSGATE_OCSF_FILE": "/state/ocsf.jsonl",
    }
    (state / "proxy.env").write_text("".join(f"{name}={value}\n" for name, value in settings.items()))
    project.ok("up", "--network", "exporting", "--admin", "127.0.0.1:9218")
    cleanup.callback(project.ok, "down")
    key = (state / "webhook.key").read_text().strip()

    project.environment["OTEL_EXPORTER_OTLP_HEADERS"] = settings["OTEL_EXPORTER_OTLP_HEADERS"]
    script = "curl -s https://denied.test/; env; cat /workspace/* /workspace/.egressgate/* /etc/egressgate/*; true"
    seen = project.ok("run", "--agent", "ci-7", "--workspace", ".", "--", "sh", "-c", script)
    assert ("egress:" in seen, token in seen, key in seen) == (True, False, False), seen
    project.ok("halt", "--host", "files.test")

    (refusal,) = eventually(lambda: collector.events(activity_name="Refuse"))
    assert (ocsf.check(refusal)["actor"]["app_name"], refusal["dst_endpoint"]["hostname"]) == ("ci-7", "denied.test")
    assert {request.headers["Authorization"] for request in collector.requests} == {f"Bearer {token}"}
    eventually(lambda: refusal["metadata"]["uid"] in (state / "ocsf.jsonl").read_text())
    (message,) = eventually(lambda: hook.tries)
    assert Webhook(key).verify(message.raw, message.headers)["data"]["host"] == "files.test"
    files = [file for file in project.folder.rglob("*") if file.is_file()]
    assert [file.name for file in files if token.encode() in file.read_bytes()] == ["proxy.env"]
