"""A sandbox and the user's package index: how its clients are told of it, and when a rule for it is offered."""

import json
import os
import re
import secrets
import shlex
import subprocess
from base64 import b64encode
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pip
import pytest

from tests.lab.needs import need_programs
from tests.lab.process import BIN, policy_text
from tests.lab.registries import FILES, INDEX, Cargo, Go, Npm, PyPI
from tests.lab.repositories import put
from tests.system.clients.test_allow_packages import me, mirror, settings_of  # noqa: F401 - Two are fixtures.
from tests.system.sandboxes.test_terminal import Terminal

# ruff: noqa: F811

RUN = ("run", "--backend", "process", "--host-tools", "--mount", f"{Path(pip.__file__).parent}:/opt/own/pip")
CARGO_HOME = os.environ.get("CARGO_HOME", str(Path.home() / ".cargo"))
CRATE = '[package]\nname = "a"\nversion = "0.0.0"\n[lib]\npath = "a.rs"\n[dependencies]\nitoa = "1"\n'
INSTALLS = {
    "pip": (PyPI, "python3 /opt/own/pip download --disable-pip-version-check pip"),
    "uv": (PyPI, "uv pip install --target lib pip"),
    "npm": (Npm, "npm install --no-audit --no-update-notifier ms"),
    "cargo": (Cargo, f"echo '{CRATE}' > Cargo.toml; cargo fetch"),
    "go": (Go, "GOSUMDB=off go mod download code.test/lib@v1.0.0"),
}
OFFER = r"This project has uv.lock. .* \[y\]es, \[N\]o: "


@pytest.fixture(autouse=True)
def _bubblewrap():
    need_programs("bwrap")


@pytest.fixture
def terminal(me, monkeypatch, cleanup):
    monkeypatch.chdir(me.project)
    me.egressgate("trust", "--yes")
    place = SimpleNamespace(command=lambda *words: [BIN / "egressgate", *words], environment=me.variables)
    return lambda *words: cleanup.enter_context(closing(Terminal(place, *words)))


def in_sandbox(me, script, **options):
    return me.egressgate(*RUN, "--", "sh", "-ec", script, CARGO_HOME=CARGO_HOME, **options)


def test_a_sandboxs_clients_use_the_rules_index_unless_the_project_names_another(me, mirror):
    need_programs("npm", "cargo", "go")
    usual, own = ({kind: mirror(kind, prefix="/all") for kind in (PyPI, Npm, Cargo, Go)} for _ in range(2))
    usual[Go].add("code.test/lib", "v1.0.0")
    me.policy.write_text(policy_text([served.rule() for served in (*usual.values(), *own.values())]))
    scripts = []
    for client, (kind, script) in INSTALLS.items():
        scripts.append(f"cd; mkdir {client}; cd {client}; {script}")
        if client in ("uv", "npm", "cargo"):
            ((path, text),) = settings_of(client, own[kind].index).items()
            settings = (
                f"mkdir -p own-{client}/.cargo; cd own-{client}; echo '{text}' > {path.removeprefix('.config/uv/')}"
            )
            scripts.append(f"cd; rm -r {client}; rm -rf .npm; {settings}; {script}")
    in_sandbox(me, "\n".join(scripts))
    assert {seen.headers["User-Agent"].partition("/")[0] for seen in usual[PyPI].requests} == {"pip", "uv"}
    assert all(served.downloads for served in (*usual.values(), own[PyPI], own[Npm], own[Cargo]))


@pytest.mark.parametrize("end", ["", "/"])
def test_uvs_lock_file_holds_however_it_spells_the_index(me, mirror, end):
    pypi = mirror(PyPI, "127.0.0.1", tls=None)
    manifest = '[project]\nname = "a"\nversion = "1"\nrequires-python = ">=3.9"\ndependencies = ["pip"]\n'
    me.put(settings_of("uv", pypi.index.removesuffix("/") + end) | {"app/pyproject.toml": manifest})
    subprocess.run([BIN / "uv", "lock", "--quiet"], cwd=me.project, env=me.variables, check=True)
    me.egressgate("allow", "--packages", "pypi")
    me.egressgate(*RUN, "--workspace", ".", "--", "uv", "lock", "--locked")


def test_what_is_printed_for_a_login_makes_it_work(me, mirror):
    token = secrets.token_hex(12)
    pypi = mirror(PyPI, login=f"Basic {b64encode(f'me:{token}'.encode()).decode()}")
    me.put(settings_of("pip", pypi.index.replace("://", f"://me:{token}@")))
    said = me.egressgate("allow", "--packages", "pypi")
    me.policy.write_text(me.policy.read_text().replace("# credential", "credential").replace("USER", "me"))
    me.egressgate("trust", "--yes")
    put(me.project, {".egressgate/secrets.yaml": re.search(r"  secrets:\n.*\n", said)[0]})
    seen = in_sandbox(me, INSTALLS["uv"][1] + "; env; cat ${XDG_CONFIG_DIRS%%:*}/uv/*", INDEX_TOKEN=token)
    assert pypi.downloads
    assert (pypi.index in seen, token in said + seen + me.policy.read_text()) == (True, False)


def test_a_refusal_of_the_clients_usual_index_suggests_a_rule_for_the_users_own(me, mirror):
    pypi = mirror(PyPI)
    me.put(settings_of("pip", pypi.index))
    script = "curl -s https://other.test/; UV_HTTP_RETRIES=0 uv --no-config pip install --target lib pip"
    said = me.egressgate(*RUN, "--", "sh", "-c", script, status=2)
    commands = re.findall("To allow it: egressgate (.*)", said)
    assert commands == ["allow other.test:443", "allow --packages pypi"]
    me.egressgate(*shlex.split(commands[1]))
    in_sandbox(me, INSTALLS["uv"][1])
    assert pypi.downloads


def test_a_locked_files_host_is_offered_as_its_index(me, mirror, terminal):
    pypi = mirror(PyPI, files_host=FILES)
    (file,) = pypi.files.values()
    me.put(settings_of("uv", pypi.index))
    lock = f"[[package]]\nsource.registry = {json.dumps(pypi.index)}\nwheels = [{{url = {json.dumps(file.url)}}}]\n"
    put(me.project, {"uv.lock": lock})
    run = terminal(*RUN, "-t", "--", "curl", "-s", file.url)
    run.expect(r"Allow installing pypi packages from your own index from now on\? .*: ")
    run.type("y\r", f"Sandboxes may install from {INDEX}")
    assert (run.ended(), [each["id"] for each in me.rules], pypi.downloads) == (56, ["pypi-packages"], [])


@pytest.mark.parametrize("answer", ["y", "n"])
def test_agent_offers_a_rule_once_and_only_at_a_terminal(me, mirror, terminal, answer):
    pypi = mirror(PyPI)
    me.put(settings_of("uv", pypi.index) | {"shell.yaml": "program: sh\n", "app/uv.lock": ""})
    words = ("agent", "--profile", me.home / "shell.yaml", "--", "-c", 'echo "index: [$PIP_INDEX_URL]"')
    assert "uv.lock" not in me.egressgate(*words)
    told = re.escape(f"index: [{pypi.index * (answer == 'y')}]")

    first = terminal(*words)
    first.expect(OFFER)
    first.type(f"{answer}\r", told)
    assert (first.ended(), len(me.rules)) == (0, answer == "y")

    second = terminal(*words)
    second.expect(rf"(?s)\A(?!.*uv\.lock).*{told}")
    assert second.ended() == 0
