"""Command-line tools."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.lab.needs import need_programs, unavailable
from tests.lab.origins import digest_of, pattern
from tests.lab.smart_git import GitServer
from tests.lab.waiting import eventually

URL, DENIED = "https://allowed.test", "https://denied.test"
GIT = ("git", "-c", "user.name=test", "-c", "user.email=test@example.test")


def test_curl(site):
    site.works("curl", "-sSf", "-o", "download", f"{URL}/bytes?n=5000000")
    assert digest_of(pattern(5_000_000)) in site.works("curl", "-sSf", "--data-binary", "@download", URL)
    site.is_refused("curl", "curl", "-sS", DENIED)


def test_wget_which_reads_only_lower_case_variables(site):
    site.works("wget", "-O", "download", f"{URL}/bytes?n=5000000")
    assert (site.folder / "download").read_bytes() == b"".join(pattern(5_000_000))
    site.is_refused("wget", "wget", "--tries=1", DENIED)


def test_chromium_which_takes_its_roots_from_nss(site):
    (site.site / "page.html").write_text("<p>loaded</p>")
    (modules := site.folder / ".pki/nssdb/pkcs11.txt").parent.mkdir(parents=True)
    modules.write_text(site.proxy.cli("env", "--format", "nss").stdout)
    chromium = ("chromium", "--headless", "--no-sandbox", "--disable-gpu", "--dump-dom")
    assert "<p>loaded</p>" in site.works(*chromium, f"{URL}/page.html")
    # Chromium exits 0 even if the page does not load.
    site.is_refused("Chromium", "sh", "-c", '"$@"; exit 1', "sh", *chromium, DENIED)


def push_and_clone(bench, url, **environment):
    subprocess.run([*GIT, "init", "--quiet", "--bare", "--initial-branch=main", bench.site / "repo.git"], check=True)
    (work := bench.folder / "work").mkdir()
    (work / "file").write_bytes(content := b"".join(pattern(2_000_000)))
    for step in (["init"], ["add", "file"], ["commit", "-m", "First"]):
        subprocess.run([*GIT, *step], cwd=work, check=True, capture_output=True)
    bench.works(*GIT, "-C", "work", "push", url, "HEAD:refs/heads/main", **environment)
    bench.works(*GIT, "clone", url, "copy", **environment)
    assert (bench.folder / "copy/file").read_bytes() == content


def test_git_over_https(bench, cleanup):
    cleanup.callback((origin := GitServer(bench.site, port=443, tls=bench.tls)).close)
    bench.start(origin)
    push_and_clone(bench, f"{URL}/repo.git")
    bench.is_refused("git over HTTPS", *GIT, "clone", f"{DENIED}/repo.git", "refused")


@pytest.mark.parametrize("helper", ["bash", "nc"])
def test_git_over_ssh(tunnelled, tcp, helper):
    need_programs("sshd", "ssh-keygen", helper)
    bench, key = tunnelled, tunnelled.folder / "key"
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
    Path("/run/sshd").mkdir(exist_ok=True)
    settings = (f"HostKey={key}", f"AuthorizedKeysFile={key}.pub", "StrictModes=no", "UsePAM=no")
    sshd = [shutil.which("sshd"), "-i", "-f", os.devnull, *(f"-o{setting}" for setting in settings)]

    def serve(sock):
        sock.setblocking(True)
        subprocess.run(sshd, stdin=sock, stdout=sock, timeout=100)

    bench.start(tcp(serve, port=22), protocol="tcp", agents=["ci-1"])
    token = bench.proxy.call("tokens", agent="ci-1", principal="someone").json()["token"]
    (only := bench.folder / "bin").mkdir()
    for name in ("git", "ssh", "sh", "cat", "unshare", "mount", helper):
        (only / name).symlink_to(shutil.which(name))
    own = f" -F none -i {key} -o StrictHostKeyChecking=no -o UserKnownHostsFile={os.devnull}"
    environment = {
        "PATH": str(only),
        "SHELL": "/bin/sh",
        "HTTPS_PROXY": bench.proxy.url.replace("//", f"//ci-1:{token}@"),
        "GIT_SSH_COMMAND": bench.environment["GIT_SSH_COMMAND"] + own,
    }
    push_and_clone(bench, f"root@allowed.test:{bench.site}/repo.git", **environment)
    bench.is_refused("git over SSH", *GIT, "clone", "git@denied.test:repo.git", "refused", **environment)


def test_psql(tunnelled, cleanup):
    need_programs("setpriv")
    if not (found := sorted(Path("/usr/lib/postgresql").glob("*/bin/postgres"))):
        unavailable("not installed: the PostgreSQL server")
    data = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
    shutil.chown(data, "nobody")
    as_nobody, quiet = ["setpriv", "--reuid=nobody"], {"cwd": data, "stdout": subprocess.DEVNULL}
    subprocess.run(
        [*as_nobody, found[-1].with_name("initdb"), "--no-sync", "-Atrust", "-Utest", data], check=True, **quiet
    )
    server = cleanup.enter_context(
        subprocess.Popen([*as_nobody, found[-1], "-D", data, "-k", data, "-h", "127.0.0.1"], **quiet)
    )
    cleanup.callback(server.terminate)
    eventually(lambda: "ready" in "".join(pid.read_text() for pid in data.glob("postmaster.pid")))

    tunnelled.start(port=5432, protocol="tcp", listen=5432)
    psql = ("psql", "-At", "-U", "test", "-d", "postgres", "-c", "select sum(n) from generate_series(1, 100) n", "-h")
    assert tunnelled.works(*psql, "allowed.test", via="listen") == "5050\n"
    tunnelled.is_refused("psql", *psql, "denied.test")
