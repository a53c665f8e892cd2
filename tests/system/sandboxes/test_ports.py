"""`--publish`, and a whole day's work in one sandbox."""

import os
import socket
import subprocess
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from io import BytesIO
from pathlib import Path

import httpx
import pytest

from egressgate import EgressError, Sandbox
from tests.lab.image import BASE
from tests.lab.ports import free_port
from tests.lab.waiting import eventually

ECHO = """
import socketserver, socket
class Echo(socketserver.StreamRequestHandler):
    def handle(self):
        self.wfile.write(self.rfile.read())
socketserver.ThreadingTCPServer(("127.0.0.1", 7000), Echo).serve_forever()
"""


def echoed(port, data):
    with suppress(ConnectionError), socket.create_connection(("127.0.0.1", port), 60) as client:
        client.sendall(data)
        client.shutdown(socket.SHUT_WR)
        return client.makefile("rb").read()


def get(port, path="/"):
    with suppress(httpx.TransportError):
        return httpx.get(f"http://127.0.0.1:{port}{path}", trust_env=False, verify=False, timeout=60).text


def test_a_port_is_on_the_hosts_loopback_while_the_sandbox_lasts(place):
    def rules():
        saved = subprocess.check_output(["iptables-save"], text=True) if place.has_stack else ""
        return [line for line in saved.splitlines() if line.startswith("-A")]

    before = rules()
    with place.sandbox(publish="0:7000").start() as box:
        port = box.ports[7000]
        assert not echoed(port, b"nobody listens yet")
        box.spawn(["python3", "-c", ECHO])
        eventually(lambda: echoed(port, b"up"))
        messages = [os.urandom(2**20) for _ in range(4)]
        with ThreadPoolExecutor() as pool:
            assert list(pool.map(echoed, [port] * 4, messages)) == messages
        assert (rules(), socket.socket().connect_ex(("127.0.0.2", port)) != 0) == (before, True)
        with pytest.raises(EgressError, match="already in use"):
            place.sandbox(publish=f"{port}:80").start()
    assert socket.socket().connect_ex(("127.0.0.1", port)) != 0


def test_run_publishes_too(place):
    port = free_port()
    script = "echo hello >index.html; exec python3 -m http.server --bind 127.0.0.1 8000"
    command = place.command("run", "--publish", f"{port}:8000", "--", "sh", "-c", script)
    with subprocess.Popen(command, env=place.environment, stdin=subprocess.DEVNULL, stderr=subprocess.PIPE) as run:
        try:
            assert b"egressgate: port 8000 is at 127.0.0.1:%d\n" % port in run.stderr
            assert eventually(lambda: get(port), 60) == "hello\n"
        finally:
            run.terminate()
            run.communicate()
    assert run.returncode == 143


def test_clone_install_test_commit_and_look_at_the_server(place, cleanup):
    site, git = place.site / "day", "git -c user.name=test -c user.email=test@example.test"
    (site / "index/greeting").mkdir(parents=True)
    with zipfile.ZipFile(site / "index/greeting/greeting-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("greeting.py", "TEXT = 'hello from the index'")
        wheel.writestr("greeting-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: greeting\nVersion: 1\n")
        wheel.writestr("greeting-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr("greeting-1.dist-info/RECORD", "")
    (site / "app").mkdir()
    (site / "app/test_it.py").write_text(
        "import greeting, unittest\nclass It(unittest.TestCase):\n"
        "    def test_it(self): print(greeting.TEXT, file=open('index.html', 'w'))\n"
    )
    prepare = f"git init -q; git add .; {git} commit -qm First; git clone -q --bare . ../app.git"
    subprocess.run(f"{prepare}; git -C ../app.git update-server-info", shell=True, cwd=site / "app", check=True)

    port = free_port()
    name = place.ok("sandbox", "start", "--workspace", ".:rw", "--publish", f"{port}:8000").strip()
    cleanup.callback(place.ok, "sandbox", "stop", name)
    script = f"""
        git clone -q {place.origin}/day/app.git; cd app
        python3 -m pip install -q --isolated --disable-pip-version-check --target ~/lib --trusted-host origin \\
            -i {place.origin}/day/index greeting
        PYTHONPATH=~/lib python3 -B -m unittest -q
        git add -A; {git} commit -qm Second
        python3 -m http.server 8000 --bind 127.0.0.1 >/dev/null 2>&1 &
    """
    place.ok("sandbox", "exec", "--fail-on-refusal", "-e", "PIP_NO_INDEX=0", name, "--", "bash", "-ec", script)
    assert eventually(lambda: get(port), 60) == "hello from the index\n"
    assert place.run("git", "-C", "app", "log", "--format=%s").stdout == "Second\nFirst\n"
    assert Path("app/index.html").exists()


@pytest.mark.xdist_group("docker")
@pytest.mark.timeout(400)
@pytest.mark.parametrize("missing", ["/bin/python3", "/bin/python3 /bin/bash"], ids=["bash", "nc"])
def test_an_image_with_no_python_publishes_with_what_it_has(engine, missing, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    recipe = BytesIO(f"FROM {BASE}\nRUN rm {missing}".encode())
    image = engine.client.images.build(fileobj=recipe, rm=True, network_mode="none")[0]
    with Sandbox(image.id, network="none", publish="0:8000").start() as box:
        box.write_file("index.html", page := "long " * 100_000)
        box.spawn(["python", "-m", "http.server", "--bind", "127.0.0.1", "8000"])
        assert eventually(lambda: get(box.ports[8000]), 60) == page
