"""The recipes of docs/access.md, as they are written there, with real git and pip."""

import re
import sys
from contextlib import closing

import pytest
import yaml

from tests.lab.origins import server_context
from tests.lab.process import ROOT, policy_text
from tests.lab.registries import PyPI
from tests.lab.smart_git import GitServer
from tests.system.test_real_clients import Bench


@pytest.fixture
def follow(start, tmp_path):
    def follow(title, origin):
        example = re.search(rf"### {title}\n.*?```yaml\n(.*?)```", (ROOT / "docs/access.md").read_text(), re.S)[1]
        here = {"host": "allowed.test", "port": origin.port, "resolves_to": ["127.0.0.1"]}
        allow = [rule | here for rule in yaml.safe_load(example)["egress"]["allow"]]
        proxy = start(text=policy_text(allow, identity="required"))
        bench = Bench(proxy, origin, tmp_path / "site", inspected=True)
        token = proxy.cli("token", "issue", "--agent", "ci-1", "--principal", "someone").stdout.strip()
        bench.environment["HTTPS_PROXY"] = f"http://ci-1:{token}@127.0.0.1:{proxy.port}"
        return bench

    (tmp_path / "site").mkdir()
    return follow


def test_clone_but_not_push(follow, tmp_path, cleanup):
    origin = cleanup.enter_context(closing(GitServer(tmp_path / "site", tls=server_context("allowed.test"))))
    bench = follow("Clone but not push", origin)
    # Enough branches that git compresses its request.
    bench.works(
        "sh",
        "-ec",
        """
        git config --global user.name test; git config --global user.email test@example.test; git init -q work; cd work
        for n in $(seq 40); do git commit -q --allow-empty -m $n; git branch b$n; done
        for owner in acme other; do git clone -q --bare . ../site/$owner/repo.git; done
    """,
    )
    bench.works("git", "clone", f"{bench.url}/acme/repo.git", "copy")
    assert bench.works("git", "-C", "copy", "rev-list", "--count", "HEAD") == "40\n"
    assert any(seen.headers["Content-Encoding"] == "gzip" for seen in origin.requests)
    challenge = bench.proxy.records(reason="identity_required")[0]  # git waits to be asked, and answers on that socket.
    assert bench.proxy.records(id=challenge["id"], verdict="allow", agent="ci-1")

    for command in (["-C", "copy", "push", "origin", "HEAD:refs/heads/new"], ["clone", f"{bench.url}/other/repo.git"]):
        status, output = bench.run("git", *command)
        assert (status != 0, "403" in output) == (True, True)
    assert not any(seen.path.endswith("/git-receive-pack") or "other" in seen.path for seen in origin.requests)
    assert bench.works("git", "-C", "site/acme/repo.git", "branch", "--list", "new") == ""


def test_install_but_not_publish(follow, registry, tmp_path):
    origin = registry(PyPI, "allowed.test")
    bench, file = follow("Install but not publish", origin), origin.add("sample", "1.0")
    (wheel := tmp_path / file.filename).write_bytes(file.data)
    pip = (sys.executable, "-m", "pip", "install", "--disable-pip-version-check", "--no-cache-dir")
    bench.works(*pip, "--target=installed", f"--index-url={bench.url}/simple", "sample")
    assert (tmp_path / "installed/sample.py").exists()
    for path in ("/legacy/", "/simple/sample/"):
        assert "request_not_allowed" in bench.works(
            "curl", "-sS", "-F", ":action=file_upload", "-F", f"content=@{wheel}", bench.url + path
        )
    assert {seen.method for seen in origin.requests} == {"GET"}
