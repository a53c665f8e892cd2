"""Every query of the dashboard, asked of a real Prometheus that scrapes a real proxy, its guard and its traffic."""

import json
import math
import re
import shutil
import subprocess
from contextlib import closing, suppress
from datetime import UTC, datetime, timedelta

import httpx
import pytest
import yaml
from dnslib import DNSRecord

from tests.lab import wire
from tests.lab.namespaces import Namespace
from tests.lab.needs import need_programs
from tests.lab.origins import echo
from tests.lab.process import BIN, ROOT, clean_environment, raw
from tests.lab.waiting import eventually

SHIPPED = ROOT / "compose/monitoring"
DASHBOARD = json.loads((SHIPPED / "grafana/dashboards/egressgate.json").read_text())
PANELS = [panel for panel in DASHBOARD["panels"] if panel["type"] != "row"]
VARIABLES = {"$instance": ".*", "$__rate_interval": "1m", "$__range": "1h"}


@pytest.fixture
def host():
    """A namespace with a bridge, so that the guard has a firewall of its own to keep."""
    need_programs("prometheus", "iptables")
    with closing(Namespace()) as host, host.entered():
        host.sh("ip link add br0 type bridge; ip link set br0 up")
        yield host


@pytest.fixture
def background(cleanup):
    def background(*command):
        process = cleanup.enter_context(subprocess.Popen(command, env=clean_environment()))
        cleanup.callback(process.kill)

    return background


def prometheus_for(proxy, folder):
    """The shipped configuration, with this proxy as its target and a faster pace."""
    config = yaml.safe_load((SHIPPED / "prometheus.yaml").read_text())
    config["global"] = {"scrape_interval": "500ms", "evaluation_interval": "500ms"}
    config["scrape_configs"][0]["static_configs"] = [{"targets": [f"127.0.0.1:{proxy.admin_port}"]}]
    (folder / "prometheus.yaml").write_text(yaml.safe_dump(config))
    shutil.copy(SHIPPED / "alerts.yaml", folder)
    flags = [f"--config.file={folder}/prometheus.yaml", f"--storage.tsdb.path={folder}/data"]
    return ["prometheus", *flags, "--web.listen-address=127.0.0.1:9090"]


def ask(route, **params):
    """The answer's data, or None while Prometheus starts."""
    with suppress(httpx.TransportError):
        reply = httpx.get(f"http://127.0.0.1:9090/api/v1/{route}", params=params, trust_env=False, verify=False)
        assert reply.status_code in (200, 503), (params, reply.text)
        return reply.json()["data"] if reply.is_success else None


def values(query):
    for variable, value in VARIABLES.items():
        query = query.replace(variable, value)
    found = ask("query", query=query) or {"result": []}
    return [value for series in found["result"] if math.isfinite(value := float(series["value"][1]))]


def test_every_query_has_data_and_real_events_raise_their_alerts(host, background, start, tcp, tmp_path):
    origin, tomorrow = tcp(echo), datetime.now(UTC) + timedelta(days=1)
    proxy = start([raw("allowed.test", origin, id="trial", expires=tomorrow)], dns_listen="127.0.0.1:0")
    background(*prometheus_for(proxy, tmp_path))
    background(
        BIN / "egressgate", "net", "guard", "--bridge=br0", "--proxy=10.9.0.2:3128", f"--state-dir={proxy.state}"
    )

    def traffic():
        with proxy.tunnel("allowed.test", origin.port) as sock:
            sock.sendall(b"x" * 1000)
            wire.read_exactly(sock, 1000)
        assert proxy.connect("denied.test:443").status == 403
        DNSRecord.question("denied.test").send("127.0.0.1", int(proxy.dns.rpartition(":")[2]), timeout=20)

    def firing():
        alerts = ask("alerts")["alerts"]
        return {a["labels"]["alertname"]: a["annotations"]["summary"] for a in alerts if a["state"] == "firing"}

    traffic()
    eventually(lambda: values("count_over_time(egress_firewall_ok[1m]) > 2"), 40)
    assert set(eventually(firing)) == {"EgressRuleExpiring"}  # The guard's first install is no drift.

    host.sh("iptables -t mangle -I PREROUTING -j ACCEPT")
    traffic()
    eventually(lambda: values("egress_upload_bytes_total") == [2000] and "EgressFirewallDrift" in firing())
    assert firing()["EgressFirewallDrift"] == "The guard of br0 found drift: not_first."
    assert firing()["EgressRuleExpiring"].startswith("The rule trial expires in 23h 5")

    eventually(lambda: values('ALERTS{alertname="EgressFirewallDrift"}') and values("egress_refusals_total") == [2])
    queries = [(panel["title"], target["expr"]) for panel in PANELS for target in panel["targets"]]
    assert [(title, query) for title, query in queries if not values(query)] == []

    exported = {sample.name for sample in proxy.samples()}
    assert set(re.findall(r"\b(?:egress|process)_\w+", (SHIPPED / "alerts.yaml").read_text())) <= exported
    selector, label = re.fullmatch(r"label_values\((.*), (\w+)\)", DASHBOARD["templating"]["list"][1]["query"]).groups()
    assert ask(f"label/{label}/values", **{"match[]": selector}) == [f"127.0.0.1:{proxy.admin_port}"]


def test_panels_have_their_own_ids_and_places_and_follow_the_chosen_data_source():
    panels = DASHBOARD["panels"]
    places = [panel["gridPos"] for panel in panels]
    cells = [(p["x"] + x, p["y"] + y) for p in places for x in range(p["w"]) for y in range(p["h"])]
    assert (len(set(cells)), max(cells)[0]) == (len(cells), 23)
    assert len({panel["id"] for panel in panels}) == len(panels)
    assert {panel["datasource"]["uid"] for panel in PANELS} == {"${datasource}"}
