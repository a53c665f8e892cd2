"""What the proxies reach: a DNS server and a web server, in a network namespace that has only loopback."""

import os
import resource
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import trustme

from bench.programs import LOAD_CORE, Process, serving, with_libraries

TUNNELLED_HOSTS, TUNNELLED_PORT = [f"www.site-{number:03}.test" for number in range(200)], 443
INSPECTED_HOST, INSPECTED_PORT = "api.inspected.test", 8443
HTTP2_HOST, STREAMING_HOST, POSTED_HOST = (f"{name}.{INSPECTED_HOST}" for name in ("http2", "streaming", "plain"))
CLEARTEXT_HOST, CLEARTEXT_PORT = "www.cleartext.test", 8080
PUBLIC_DOMAIN, _PUBLIC_ADDRESS = "web.test", "203.0.114.1"
"""A public rule needs a public address. This one exists only in the benchmark's namespace."""
MODEL_PORT = 8081
"""Where the load generator plays the model, behind nginx."""

# With no TIME_WAIT, one run cannot leave the next short of ports.
_SET_UP = f"""
ip link set lo up
ip address add {_PUBLIC_ADDRESS} dev lo
sysctl -qw net.ipv4.tcp_max_tw_buckets=0
mount --make-rprivate /
mount --bind "$0" /etc/resolv.conf
"""
_DNSMASQ = "--no-daemon --conf-file=/dev/null --no-resolv --no-hosts --local=/test/ --address=/test/127.0.0.1"
_NGINX = """
daemon off;
master_process off;
user root;
pid nginx.pid;
events { worker_connections 4096; }
http {
    client_body_temp_path temp; proxy_temp_path temp; fastcgi_temp_path temp; scgi_temp_path temp; uwsgi_temp_path temp;
    log_format seen "$uri|$http_authorization|$http_x_stainless_lang|$server_protocol|"
                    "$ssl_protocol $ssl_cipher $ssl_curve";
    access_log off;
    open_file_cache max=10;
    keepalive_requests 1000000000;
    keepalive_timeout 10m;
    ssl_protocols TLSv1.3;
    # Left to choose, it may take a curve that costs it more than the whole connection costs a proxy.
    ssl_ecdh_curve X25519;
    # No proxy can resume a session, so each makes the same full handshake.
    ssl_session_tickets off;
    ssl_session_cache off;
    ssl_certificate origin.pem;
    ssl_certificate_key origin.pem;
    root .;
    add_header Cache-Control "private, no-store";
    add_header Strict-Transport-Security "max-age=31536000";
    add_header X-Request-Id $request_id;
    client_max_body_size 0;
    client_body_buffer_size 20m;
    server {
        listen 127.0.0.1:%(port)d ssl;
        listen 127.0.0.1:%(cleartext_port)d;
        listen %(public)s:%(port)d ssl;
        listen %(public)s:%(cleartext_port)d;
        location /v1/items/ { default_type application/json; try_files /small =404; }
        location /v1/files/ { default_type application/octet-stream; try_files /large =404; }
        # The mirror makes it read the whole body before it answers. Squid may hang up after an early answer.
        location ~ ^/(acme/|data/|graphql|mcp|upload|v1/messages) {
            mirror /nowhere; try_files /small =404; error_page 405 =200 /reply;
        }
        location = /nowhere { internal; return 204; }
        location = /reply { internal; default_type application/json; }
        location / { access_log origin.log seen; return 200; }
    }
    server {
        listen 127.0.0.1:%(port)d ssl;
        server_name %(http2_host)s;
        http2 on;
        location /v1/items/ { default_type application/json; try_files /small =404; }
        location / { access_log origin.log seen; return 200; }
    }
    server {
        listen 127.0.0.1:%(port)d ssl;
        server_name %(streaming_host)s;
        # The load asks as Claude Code does. The check of the same work has no model behind it.
        location / {
            if ($args != "beta=true") { access_log origin.log seen; return 200; }
            proxy_pass http://127.0.0.1:%(model_port)d; proxy_buffering off;
        }
    }
}
"""


def isolate(folder: Path) -> None:
    """Move this process into namespaces of its own, and onto the core that the proxies leave."""
    folder.chmod(0o1777)  # Squid gives up root.
    (folder / "resolv.conf").write_text("nameserver 127.0.0.1\n")
    os.unshare(os.CLONE_NEWNET | os.CLONE_NEWNS)
    subprocess.run(["sh", "-ec", _SET_UP, folder / "resolv.conf"], check=True)
    os.sched_setaffinity(0, {LOAD_CORE})
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)


@contextmanager
def servers(folder: Path) -> Iterator[Process]:
    """Run dnsmasq and nginx, and give the latter. It records in `origin.log` each request that is not the load's."""
    authority = trustme.CA()
    authority.cert_pem.write_to_path(folder / "origin-ca.pem")
    certificate = authority.issue_cert(INSPECTED_HOST, f"*.{INSPECTED_HOST}", f"*.{PUBLIC_DOMAIN}")
    certificate.private_key_and_cert_chain_pem.write_to_path(folder / "origin.pem")
    (folder / "reply").write_text('{"usage": {"input_tokens": 300, "output_tokens": 250}, "text": "' + "x" * 958 + '"}')
    (folder / "small").write_text('{"text": "' + "x" * 1012 + '"}')
    (folder / "large").write_bytes(os.urandom(64 * 2**20))
    ports = {"port": INSPECTED_PORT, "cleartext_port": CLEARTEXT_PORT, "model_port": MODEL_PORT}
    hosts = {"http2_host": HTTP2_HOST, "streaming_host": STREAMING_HOST, "public": _PUBLIC_ADDRESS}
    (folder / "nginx.conf").write_text(_NGINX % {**ports, **hosts})
    dnsmasq = [*with_libraries("usr/sbin/dnsmasq"), *_DNSMASQ.split(), "--local-ttl=60"]
    dnsmasq.append(f"--address=/{PUBLIC_DOMAIN}/{_PUBLIC_ADDRESS}")
    nginx = [*with_libraries("usr/sbin/nginx"), "-e", "stderr", "-p", folder, "-c", "nginx.conf"]
    with (
        serving(dnsmasq, port=53, core=LOAD_CORE, output=folder / "dnsmasq.out"),
        serving(nginx, port=INSPECTED_PORT, core=LOAD_CORE, output=folder / "nginx.out") as origin,
    ):
        yield origin
