"""Stands in for Grafana's image. It uses what Grafana would, at the same paths, and answers with what it found."""

import configparser
import json
import re
import signal
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from urllib.request import urlopen


def provisioned(kind, key):
    (file,) = Path("/etc/grafana/provisioning", kind).iterdir()
    return re.search(rf"{key}: (\S+)", file.read_text())[1]


def findings():
    settings = configparser.ConfigParser()
    settings.read("/etc/grafana/grafana.ini")
    password = re.fullmatch(r"\$__file\{(.*)\}", settings["security"]["admin_password"])[1]
    with urlopen(f"{provisioned('datasources', 'url')}/api/v1/status/buildinfo", timeout=5) as reply:
        return {
            "password": Path(password).read_text(),
            "home": json.loads(Path(settings["dashboards"]["default_home_dashboard_path"]).read_text())["uid"],
            "dashboards": [path.name for path in Path(provisioned("dashboards", "path")).iterdir()],
            "datasource": json.load(reply)["status"],
        }


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = json.dumps({} if self.path == "/api/health" else findings()).encode()
        self.send_response(200)
        self.end_headers()
        self.wfile.write(body)


signal.signal(signal.SIGTERM, lambda *_: sys.exit())
Path("/var/lib/grafana/grafana.db").touch()
HTTPServer(("0.0.0.0", 3000), Handler).serve_forever()
