"""Export from a real proxy, to a collector and to a file."""

import json
import os
import signal
import ssl
import time
from contextlib import closing
from pathlib import Path

import pytest
import trustme

from tests.lab import ocsf, wire
from tests.lab.collector import Answer, Collector
from tests.lab.origins import echo, server_context
from tests.lab.ports import free_port
from tests.lab.process import raw, rule
from tests.lab.waiting import eventually

PATIENT_AT_SHUTDOWN = """
import sys
if "-m" not in sys.orig_argv:  # The proxy's child processes run this too.
    from egressgate.proxy.server import exports
    exports._LAST_RECORDS = 15
"""


@pytest.fixture
def collector(cleanup):
    return cleanup.enter_context(closing(Collector()))


@pytest.fixture
def exporting(prepare, collector):
    def start(*rules, variables=None, **settings):
        proxy = prepare(rules, **settings)
        proxy.environment = collector.environment | (variables or {})
        return proxy.start()

    return start


def refuse(proxy, count):
    for number in range(count):
        assert proxy.connect(f"denied-{number}.test:443").status == 403


def seals(proxy):
    files = [*sorted(proxy.state.glob("audit.jsonl.*")), proxy.log]
    return [json.loads(line)["hash"] for file in files for line in file.read_text().splitlines()]


def uids(events):
    return [event["metadata"]["uid"] for event in events]


def about(pid, name):
    try:
        return Path(f"/proc/{pid}/{name}").read_text()
    except OSError:
        return ""


def exporters(proxy):
    tasks = [task.name for task in Path(f"/proc/{proxy.process.pid}/task").iterdir()]
    children = [pid for task in tasks for pid in about(proxy.process.pid, f"task/{task}/children").split()]
    return [int(pid) for pid in children if "export.exporter" in about(pid, "cmdline")]


@pytest.mark.also("mitmdump")
def test_the_collector_and_the_file_get_every_record_by_the_end(exporting, collector, web, tmp_path):
    origin, file = web(), tmp_path / "siem/ocsf.jsonl"
    variables = {"OTEL_EXPORTER_OTLP_HEADERS": "Authorization=Bearer%20hunter2", "OTEL_SERVICE_NAME": "egress"}
    settings = {"ocsf_file": file, "instance": "one", "prelude": PATIENT_AT_SHUTDOWN}
    proxy = exporting(rule("a.test", origin.port, id="to-a"), variables=variables, **settings)
    login, target = proxy.login("ml-1"), f"a.test:{origin.port}"
    upload = wire.request(f"http://{target}/", target, "POST", login, "Content-Length: 5000") + bytes(5000)
    assert proxy.ask(upload).status == 200
    sent = proxy.record("close")["bytes_up"]
    eventually(lambda: proxy.metric("egress_export_records_total") == 2 * len(seals(proxy)))
    assert (proxy.metric("egress_export_lag_records"), proxy.metric("egress_export_ok")) == (0, 2)
    children = exporters(proxy)
    assert ["hunter2" in about(pid, "cmdline") for pid in children] == [False, False]
    refuse(proxy, 3)
    assert proxy.stop(signal.SIGTERM) == 0

    events = list(map(ocsf.check, collector.events()))
    assert uids(events) == seals(proxy)
    assert list(map(json.loads, file.read_text().splitlines())) == events
    assert sum(event["traffic"]["bytes_out"] for event in events if "traffic" in event) == sent > 5000
    (request,) = [log for log in collector.logs if log.message.event_name == "egressgate.request"]
    assert {"service.name": "egress", "service.instance.id": "one"}.items() <= request.resource.items()
    assert {"egressgate.agent": "ml-1", "egressgate.rule": "to-a"}.items() <= request.attributes.items()
    heads = {(each.path, each.headers["Authorization"]) for each in collector.requests}
    assert (heads, "hunter2" in proxy.output) == ({("/v1/logs", "Bearer hunter2")}, False)
    eventually(lambda: not any(about(pid, "cmdline") for pid in children))


def test_json_with_gzip_and_a_client_certificate(prepare, cleanup, tmp_path):
    private = trustme.CA()
    context, client = server_context("127.0.0.1", ca=private), private.issue_cert("proxy.test")
    private.configure_trust(context)
    context.verify_mode = ssl.CERT_REQUIRED
    collector = cleanup.enter_context(closing(Collector(tls=context)))
    files = {"CERTIFICATE": private.cert_pem, "CLIENT_CERTIFICATE": client.cert_chain_pems[0]}
    options = {"ENDPOINT": f"{collector.url}/own/path", "PROTOCOL": "http/json", "COMPRESSION": "gzip"}
    for name, pem in (files | {"CLIENT_KEY": client.private_key_pem}).items():
        options[name] = tmp_path / name
        pem.write_to_path(options[name])
    proxy = prepare()
    proxy.environment = {f"OTEL_EXPORTER_OTLP_LOGS_{name}": value for name, value in options.items()}
    proxy.start()
    assert uids(eventually(collector.events)) == seals(proxy)
    (request,) = collector.requests
    shape = (request.path, request.headers["Content-Type"], request.headers["Content-Encoding"])
    assert shape == ("/own/path", "application/json", "gzip")

    proxy.stop()
    del proxy.environment["OTEL_EXPORTER_OTLP_LOGS_CERTIFICATE"]
    proxy.start()
    eventually(lambda: "failed in TLS (self-signed certificate in certificate chain)" in proxy.output)
    assert collector.requests == [request]


def test_traffic_goes_on_while_the_collector_hangs_and_export_survives_kills(exporting, collector, tcp):
    origin = tcp(echo)
    proxy = exporting(raw("a.test", origin), variables={"OTEL_EXPORTER_OTLP_TIMEOUT": "1000"})
    lost = [sample.value for sample in proxy.samples() if sample.name == "egress_export_lost_records_total"]
    assert lost == [0, 0]  # An alert sees no increase in a series that first appears at 1.
    eventually(lambda: proxy.metric("egress_export_records_total") == 1)
    collector.answer = lambda logs: Answer(503)
    collector.awake.clear()
    for _ in range(20):
        with proxy.tunnel("a.test", origin.port) as sock:
            sock.sendall(b"ping")
            assert sock.recv(4) == b"ping"
    eventually(lambda: proxy.metric("egress_export_lag_records") == 40)
    eventually(lambda: "did not answer within 1 s" in proxy.output)
    assert proxy.metric("egress_export_ok") == 0

    (first,) = exporters(proxy)
    os.kill(first, signal.SIGKILL)
    (second,) = eventually(lambda: set(exporters(proxy)) - {first})
    proxy.stop(signal.SIGKILL)
    eventually(lambda: not about(second, "cmdline"))

    with closing(Collector()) as mended:
        proxy.environment = mended.environment
        proxy.start()
        eventually(lambda: uids(mended.events()) == seals(proxy)[1:])


def test_an_absent_collector_gets_everything_when_it_comes(exporting, cleanup):
    port = free_port()
    proxy = exporting(variables={"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{port}"})
    refuse(proxy, 5)
    eventually(lambda: f"the collector at 127.0.0.1:{port} cannot be reached" in proxy.output)
    collector = cleanup.enter_context(closing(Collector(port=port)))
    eventually(lambda: uids(collector.events()) == seals(proxy))
    eventually(lambda: "Export (otlp) goes on." in proxy.output)


def test_it_says_so_if_rotation_overtook_it(exporting, collector):
    collector.awake.clear()
    proxy = exporting(audit_max_size="2KiB", audit_keep=1)
    eventually(lambda: collector.requests)
    refuse(proxy, 40)
    assert proxy.stop() == 0  # It waits only so long.
    assert "Export (otlp) sends its last 41 records at the next start." in proxy.output

    with closing(Collector()) as mended:
        proxy.environment = mended.environment
        proxy.start()
        eventually(lambda: uids(mended.events())[1:] == seals(proxy))
    notice, oldest, *_ = mended.events()
    lost = oldest["metadata"]["sequence"] - 1
    assert (ocsf.check(notice)["class_name"], notice["count"], lost > 20) == ("Application Error", lost, True)
    assert proxy.metric("egress_export_lost_records_total", sink="otlp", cause="rotated") == lost
    eventually(lambda: f"Rotation overtook export: {lost} records, 1 to {lost}," in proxy.output)


def test_one_record_that_is_rejected_holds_up_no_other(exporting, collector):
    def answer(logs):
        is_bad = any(log.attributes.get("server.address") == "denied-6.test" for log in logs)
        return Answer(400 if is_bad else 413 if len(logs) > 3 else 200)

    collector.answer = answer
    proxy = exporting()
    refuse(proxy, 10)
    eventually(lambda: proxy.metric("egress_export_lag_records") == 0)
    bad, (notice,) = proxy.record(host="denied-6.test"), collector.events(class_name="Application Error")
    assert uids(collector.events()) == [uids([notice])[0] if seal == bad["hash"] else seal for seal in seals(proxy)]
    assert notice["message"].startswith(f"Record {bad['seq']} was rejected")
    assert proxy.metric("egress_export_lost_records_total", cause="rejected") == 1


@pytest.mark.parametrize("status", [401, 500])
def test_a_collector_that_rejects_everything_loses_nothing(exporting, collector, status):
    collector.answer = lambda logs: Answer(status)
    proxy = exporting()
    refuse(proxy, 5)
    eventually(lambda: f"answered {status}" in proxy.output)
    collector.answer = lambda logs: Answer()
    eventually(lambda: set(uids(collector.events())) >= set(seals(proxy)))
    assert proxy.metric("egress_export_lost_records_total") == 0


def test_a_collector_that_is_mended_just_before_the_notice_still_gets_the_record(exporting, collector):
    statuses = [401]
    collector.answer = lambda logs: Answer(statuses.pop() if statuses else 200)
    proxy = exporting()
    eventually(lambda: uids(collector.events())[1:] == seals(proxy))
    assert proxy.metric("egress_export_lost_records_total") == 0


def test_retry_after_is_obeyed_and_a_partial_success_is_counted_and_not_repeated(exporting, collector):
    answers, times = [Answer(429, retry_after="2"), Answer(rejected=1)], []
    collector.answer = lambda logs: times.append(time.monotonic()) or (answers.pop(0) if answers else Answer())
    proxy = exporting()
    eventually(lambda: proxy.metric("egress_export_lost_records_total", cause="rejected") == 1)
    refuse(proxy, 1)
    assert uids(eventually(collector.events)) == seals(proxy)[1:]
    assert (len(times), times[1] - times[0] >= 2) == (3, True)


def test_the_file_is_rotated_and_a_torn_line_spoils_no_other(start, tmp_path):
    file = tmp_path / "ocsf.jsonl"
    file.write_text('{"torn')
    proxy = start(ocsf_file=file, audit_max_size="6KiB")
    refuse(proxy, 8)
    eventually(lambda: proxy.metric("egress_export_lag_records") == 0)
    refuse(proxy, 1)
    eventually(lambda: proxy.metric("egress_export_lag_records") == 0)
    torn, *lines = (file.with_suffix(".jsonl.1").read_text() + file.read_text()).splitlines()
    assert (torn, uids(map(json.loads, lines))) == ('{"torn', seals(proxy))


def test_as_many_rotated_files_are_kept_as_of_the_log(start, tmp_path):
    file = tmp_path / "ocsf.jsonl"
    proxy = start(ocsf_file=file, audit_max_size="1KiB", audit_keep=3)
    for count in range(2, 8):
        eventually(lambda: proxy.metric("egress_export_lag_records") == 0)
        assert proxy.connect(f"denied.test:{count}").status == 403
    eventually(lambda: proxy.metric("egress_export_lag_records") == 0)
    names = [f"ocsf.jsonl{end}" for end in (".3", ".2", ".1", "")]
    assert sorted(path.name for path in tmp_path.glob("ocsf*")) == sorted(names)
    kept = [json.loads(line) for name in names for line in (tmp_path / name).read_text().splitlines()]
    assert [event["metadata"]["sequence"] for event in kept] == list(range(8 - len(kept), 8))


@pytest.mark.also("mitmdump")
def test_an_endpoint_that_is_meant_for_other_programs_gets_nothing(exporting, collector):
    proxy = exporting(variables={"OTEL_LOGS_EXPORTER": ""})
    refuse(proxy, 1)
    eventually(lambda: "the audit log is sent there only with --otlp on" in proxy.output)
    assert [sample.name for sample in proxy.samples() if "export" in sample.name] == []
    assert (proxy.stop(), collector.connections) == (0, 0)
    proxy.settings["otlp"] = "on"
    proxy.start()
    eventually(lambda: uids(collector.events()) == seals(proxy))


def test_a_web_page_is_no_delivery(exporting, collector):
    collector.answer = lambda logs: Answer(page=("text/html; charset=utf-8", b"<!doctype html><h1>Sign in</h1>"))
    proxy = exporting()
    refuse(proxy, 3)
    eventually(lambda: "answered 200 with a web page (check the endpoint" in proxy.output)
    counts = [proxy.metric(f"egress_export_{name}") for name in ("ok", "records_total", "lost_records_total")]
    assert (counts, proxy.metric("egress_export_lag_records")) == ([0, 0, 0], 4)
    collector.answer = lambda logs: Answer()
    eventually(lambda: uids(collector.events()) == seals(proxy))


def test_the_collectors_own_reasons_are_logged_as_text(exporting, collector):
    answers = [Answer(rejected=1, message="too old\n\x1b[2JListening"), Answer(message="use gzip")]
    collector.answer = lambda logs: answers.pop(0) if answers else Answer()
    proxy = exporting()
    eventually(lambda: 'rejected 1 of the records 1 to 1, and said "too old\\n\\x1b[2JListening".' in proxy.output)
    refuse(proxy, 1)
    eventually(lambda: 'The collector took the records, and said "use gzip".' in proxy.output)


@pytest.mark.parametrize(("variables", "settings"), [({"OTEL_SDK_DISABLED": "TRUE"}, {}), ({}, {"otlp": "off"})])
def test_with_export_off_nothing_runs_for_it(exporting, collector, variables, settings):
    proxy = exporting(variables=variables, **settings)
    assert [sample.name for sample in proxy.samples() if "export" in sample.name] == []
    assert (exporters(proxy), proxy.stop(), collector.connections) == ([], 0, 0)


def test_variables_that_cannot_be_used_stop_the_proxy_only_if_export_was_demanded(exporting, collector):
    proxy = exporting(variables={"OTEL_EXPORTER_OTLP_PROTOCOL": "grpc"})
    eventually(lambda: "The audit log is not exported. OTEL_EXPORTER_OTLP_PROTOCOL is grpc, but" in proxy.output)
    assert [sample.value for sample in proxy.samples() if sample.name == "egress_export_ok"] == [0]
    proxy.stop()
    proxy.settings["otlp"] = "on"
    assert (proxy.launch().process.wait(60), collector.connections) == (2, 0)
