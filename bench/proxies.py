"""The contenders. Each has one core, the same allowlist, request rule and credential, and a log in a file."""

import secrets
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import trustme

from bench.network import (
    CLEARTEXT_HOST,
    CLEARTEXT_PORT,
    HTTP2_HOST,
    INSPECTED_HOST,
    INSPECTED_PORT,
    POSTED_HOST,
    PUBLIC_DOMAIN,
    STREAMING_HOST,
    TUNNELLED_HOSTS,
    TUNNELLED_PORT,
)
from bench.programs import PROXY_CORE, UNPACKED, Process, serving, with_libraries

OURS, BASELINE, SQUID, NO_PROXY = "egressgate", "baseline", "Squid", "no proxy"
SECRET = secrets.token_hex(24)
_PORTS = {OURS: 3128, BASELINE: 3129, SQUID: 3130}

_SQUID = f"""
http_port 127.0.0.1:{{port}} ssl-bump tls-cert={{home}}/signing.pem generate-host-certificates=on
sslcrtd_program {{certgen}}
tls_outgoing_options cafile={{folder}}/origin-ca.pem

acl tunnelled dstdomain -n "{{home}}/tunnelled.txt"
acl tunnelled_port port {TUNNELLED_PORT}
acl inspected dstdomain -n .{INSPECTED_HOST}
acl inspected_port port {INSPECTED_PORT}
acl api_host dstdomain -n {INSPECTED_HOST}
acl posted dstdomain -n {POSTED_HOST}
acl streaming dstdomain -n {STREAMING_HOST}
acl cleartext dstdomain -n {CLEARTEXT_HOST}
acl cleartext_port port {CLEARTEXT_PORT}
acl public dstdomain -n .{PUBLIC_DOMAIN}
acl reads method GET
acl posts method POST
acl messages urlpath_regex ^/v1/messages
acl api urlpath_regex ^/v1/
acl step1 at_step SslBump1
http_access allow CONNECT tunnelled_port tunnelled
http_access allow CONNECT inspected_port inspected
http_access allow inspected_port api_host reads api
http_access allow cleartext_port cleartext reads api
http_access allow inspected_port streaming posts messages
http_access allow inspected_port posted posts
http_access allow CONNECT inspected_port public
http_access allow inspected_port public reads api
http_access deny all
ssl_bump splice tunnelled_port
ssl_bump peek step1
ssl_bump bump all
request_header_access Authorization deny inspected
request_header_add Authorization "Bearer {SECRET}" inspected

access_log stdio:{{home}}/access.log
cache deny all

# The rest only lets it run without being installed.
cache_log /dev/null
error_directory {{home}}/debian/usr/share/squid-langpack/templates
icon_directory {{home}}
mime_table /dev/null
logfile_daemon /bin/false
unlinkd_program /bin/false
pid_filename none
pinger_enable off
shutdown_lifetime 0 seconds
visible_hostname bench.test
"""
# At the default bound, the one client that makes all this load would pass its share of the audit log, and be slowed.
AMPLE_LOG = "EGRESSGATE_AUDIT_KEEP=1000"
# A script rather than `python -m`, so that `python -m cProfile` can be a prefix too.
_LAUNCHER = f"#!{sys.executable}\nimport runpy\nrunpy.run_module('egressgate', run_name='__main__')\n"


@dataclass(frozen=True)
class Running:
    name: str
    port: int
    ca: Path
    """The one CA that its clients trust, so that a request that was not inspected fails."""
    process: Process


@dataclass(frozen=True)
class Contender:
    name: str
    checkout: Path | None = None
    """Where egressgate's code is. Squid has none."""
    prefix: Sequence[str] = ()
    policy: str | None = None
    """A policy for egressgate, in place of the one that it shares with Squid."""

    @contextmanager
    def running(self, folder: Path) -> Iterator[Running]:
        """Start it afresh, with its files in the subfolder that has its name."""
        home, port = folder / self.name, _PORTS[self.name]
        shutil.rmtree(home, ignore_errors=True)
        home.mkdir()
        command = self._egressgate(home, port) if self.checkout else _squid(home, port)
        with serving(command, port=port, core=PROXY_CORE, output=folder / f"{self.name}.out") as process:
            yield Running(self.name, port, home / "ca.pem", process)

    def _egressgate(self, home: Path, port: int) -> list[object]:
        write_policy(home / "egress.yaml")
        if self.policy:
            (home / "egress.yaml").write_text(self.policy)
        signing = ", aws: {aws: {}}" * ("sigv4" in (self.policy or ""))  # Only this rule needs the AWS keys.
        (home / "secrets.yaml").write_text(f"secrets: {{api: {{env: BENCH_SECRET}}{signing}}}\n")
        (launcher := home / "launch.py").write_text(_LAUNCHER)
        launcher.chmod(0o755)
        flags = [
            f"--listen=127.0.0.1:{port}",
            f"--admin=127.0.0.1:{port + 6000}",
            f"--policy={home}/egress.yaml",
            f"--state-dir={home}",
            f"--origin-ca={home.parent}/origin-ca.pem",
            "--max-client-connections=16000",
        ]
        keys = [f"{name}={SECRET}" for name in ("BENCH_SECRET", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")]
        return ["env", f"PYTHONPATH={self.checkout}", AMPLE_LOG, *keys, *self.prefix, launcher, "serve", *flags]


def write_policy(path: Path, rules: int | None = None) -> None:
    """Allow the hosts that the loads use, and then as many others as make up the number of rules."""
    local, reads, credential = "resolves_to: [127.0.0.1]", 'requests: ["GET /v1/**"]', "credential: {secret: api}"
    model = 'model: {api: anthropic, models: ["small-*"]}'
    entries = [
        f"{{host: {INSPECTED_HOST}, port: {INSPECTED_PORT}, {local}, {reads}, {credential}}}",
        f"{{host: {HTTP2_HOST}, port: {INSPECTED_PORT}, {local}, {reads}, {credential}}}",
        f"{{host: {STREAMING_HOST}, port: {INSPECTED_PORT}, {local}, {model}, {credential}}}",
        f"{{host: {CLEARTEXT_HOST}, port: {CLEARTEXT_PORT}, {local}, {reads}}}",
        *(f"{{host: {host}, port: {TUNNELLED_PORT}, {local}}}" for host in TUNNELLED_HOSTS),
        *(f"host-{number}.other.test" for number in range(rules or 0)),
    ][:rules]
    path.write_text("egress:\n  allow:\n" + "".join(f"    - {entry}\n" for entry in entries))


def _squid(home: Path, port: int) -> list[object]:
    # Squid gives up root, and its own user may be unable to read the checkout.
    tree = shutil.copytree(UNPACKED, home / "debian", symlinks=True)
    authority = trustme.CA()
    authority.cert_pem.write_to_path(home / "ca.pem")
    (home / "signing.pem").write_bytes(authority.cert_pem.bytes() + authority.private_key_pem.bytes())
    (home / "tunnelled.txt").write_text("\n".join(TUNNELLED_HOSTS))
    certgen = [*with_libraries("usr/lib/squid/security_file_certgen", tree), "-s", f"{home}/certificates", "-M", "4MB"]
    (home / "squid.conf").write_text(_SQUID.format(port=port, home=home, folder=home.parent, certgen=" ".join(certgen)))
    subprocess.run([*certgen, "-c"], check=True, stdout=subprocess.DEVNULL)
    subprocess.run(["chown", "-R", "proxy", home], check=True)
    squid = with_libraries("usr/sbin/squid-openssl", tree)
    return [*squid, "-N", "-d1", "-n", f"bench{secrets.token_hex(4)}", "-f", home / "squid.conf"]
