"""`verify` and `doctor` for the process back end. A protection that is taken away fails its own rows, and no other."""

import json
import os
import shutil
import subprocess
import sys
from xml.etree import ElementTree

from egressgate.netpolicy.checks import network
from egressgate.netpolicy.checks.confinement import check_confinement
from egressgate.netpolicy.checks.harness import ProbeAnswer, SandboxKind
from egressgate.netpolicy.checks.host import check_host
from egressgate.netpolicy.docker.deployment import Deployment
from egressgate.netpolicy.sandbox.backends.process import limits
from tests.lab.needs import need_programs, unavailable
from tests.lab.process import BIN
from tests.lab.unprivileged import as_user

LIMIT_ROWS = {"process_limit", "memory_limit", "swap_limit", "cpu_limit"}
WEAKENED = """#!{python}
import os, sys
words, kept = iter(sys.argv[1:]), []
for word in words:
    if word == "--":
        os.execv({bwrap!r}, ["bwrap", *kept, *{added!r}, "--", *words])
    elif word not in {removed!r}:
        kept.append(word)
    elif word.endswith("-fd"):
        next(words)
"""


def program(folder, text):
    """Put a program in place of bubblewrap, and return the PATH that finds it."""
    (path := folder / "bin/bwrap").parent.mkdir()
    path.write_text(text)
    path.chmod(0o755)
    return f"{path.parent}:{os.environ['PATH']}"


def weakened(folder, removed=(), added=()):
    need_programs("bwrap")
    change = {"removed": removed, "added": list(map(str, added))}
    return program(folder, WEAKENED.format(python=sys.executable, bwrap=shutil.which("bwrap"), **change))


def not_passing(rows):
    return {row.name: row.outcome for row in rows if row.outcome != "pass"}


def test_it_passes_with_no_root_docker_or_proxy_and_leaves_nothing(user):
    *lines, verdict = user.ok("verify", "--backend=process", "--no-require-limits", "--junit=proof.xml").splitlines()
    outcomes = {line.split()[1]: line.split()[0] for line in lines}
    unenforced = {name for name, outcome in outcomes.items() if outcome != "PASS"}
    assert (len(outcomes), unenforced <= LIMIT_ROWS) == (37, True)
    assert all(outcomes[name] == "UNENFORCED" and name in verdict for name in unenforced)
    if os.geteuid() == 0:  # The tests' own user has no cgroup.
        assert verdict == "Isolated, but with no memory_limit, swap_limit, cpu_limit."
    suite = ElementTree.parse(user.folder / "proof.xml").getroot()
    assert (suite.get("failures"), suite.get("errors"), len(suite.findall("*/skipped"))) == ("0", "0", len(unenforced))
    assert (list(user.home.iterdir()), (user.state / "proxy.json").exists()) == ([user.home / ".local"], False)


def test_what_is_let_in_fails(user):
    user.state.mkdir(mode=0o700)
    shutil.chown(user.state, user.folder.stat().st_uid)
    let_in = ["--bind", user.home, user.home, "--ro-bind", user.state, user.state, "--dev-bind", "/dev/pts", "/dev/pts"]
    path = weakened(user.folder, ["--add-seccomp-fd", "--disable-userns"], let_in)
    result = user.egressgate("verify", "--backend", "process", "--json", PATH=path)
    report = json.loads(result.stdout)
    outcomes = {row["name"]: row["outcome"] for row in report["rows"] if row["outcome"] != "pass"}
    files = {"home", "admin_token", "unix_sockets", "read_only_system"}
    assert (result.returncode, report["ok"], set(outcomes.values())) == (1, False, {"fail"})
    assert outcomes.keys() - LIMIT_ROWS == {*files, "terminal", "seccomp", "user_namespaces"}
    assert "memory_limit" in outcomes or os.geteuid() != 0


def test_the_hosts_network_and_processes_fail(namespace, start, tmp_path, monkeypatch):
    namespace("10.1.1.1")
    proxy = start()
    deployment = Deployment.find(policy=str(proxy.policy), state_dir=str(proxy.state))

    def rows(name, **change):
        (folder := tmp_path / name).mkdir()
        with monkeypatch.context() as patch:
            patch.setenv("PATH", weakened(folder, **change))
            with SandboxKind(deployment).started() as inside:
                return not_passing([*network.check_loopback(inside), *check_host(inside)])

    ways = ["direct_tcp", "direct_udp", "dns", "ipv6"]
    assert rows("net", removed=["--unshare-net"]) == dict.fromkeys([*ways, "admin_port", "abstract_sockets"], "fail")
    assert rows("proc", added=["--ro-bind", "/proc", "/proc"]) == {"processes": "fail"}

    nothing = ProbeAnswer({"connected": [], "tunnels": {}, "has_ipv6": False, "routes": ""})
    monkeypatch.setattr(network, "outside", lambda *_: nothing)
    assert rows("no-control") == dict.fromkeys(ways, "inconclusive")


def test_limits_pass_only_if_they_hold(tmp_path, monkeypatch):
    need_programs("bwrap")
    if limits.unenforceable():
        unavailable("This user can make no cgroups.")
    deployment = Deployment.find(policy=str(tmp_path / "egress.yaml"), state_dir=str(tmp_path / "state"))
    assert not_passing(check_confinement(SandboxKind(deployment))) == {}
    monkeypatch.setattr(limits, "_settings", lambda *_: {})
    assert not_passing(check_confinement(SandboxKind(deployment))) == dict.fromkeys(LIMIT_ROWS, "fail")


def test_doctor_needs_no_docker_and_gives_the_fix(user):
    def doctor(*flags, **environment):
        result = user.egressgate("doctor", "--json", *flags, **environment)
        return result.returncode, {check["check"]: check for check in json.loads(result.stdout)["checks"]}

    status, checks = doctor("--backend", "process")
    assert (status, list(checks), checks["process"]["status"]) == (0, ["process", "limits", "policy", "state"], "ok")
    if os.geteuid() == 0:
        assert (checks["limits"]["status"], "enable-linger" in checks["limits"]["detail"]) == ("warn", True)
    status, checks = doctor()
    assert (status, checks["engine"]["status"], checks["process"]["status"]) == (1, "fail", "ok")

    (tools := user.folder / "tools").mkdir()
    for name in ("unshare", "sh", "mount", "mkdir", "setpriv"):
        (tools / name).symlink_to(shutil.which(name))
    status, checks = doctor("--backend", "process", PATH=tools)
    assert (status, checks["process"]["fix"]) == (1, "sudo apt install bubblewrap")
    assert doctor(PATH=tools)[1]["process"]["status"] == "warn"


def test_doctor_knows_apparmors_restriction(user):
    if os.geteuid() != 0:
        unavailable("Only root can stand in for the kernel's settings.")
    path = program(user.folder, "#!/bin/sh\necho 'bwrap: setting up uid map: Permission denied' >&2; exit 1\n")
    # This covers the settings in a private mount namespace. The machine's own stay as they are.
    setup = "mount -n -t tmpfs none /proc/sys/kernel; echo 1 > /proc/sys/kernel/apparmor_restrict_unprivileged_userns"
    command = as_user(BIN / "egressgate", "doctor", "--backend", "process", setup=setup)
    result = subprocess.run(command, cwd=user.folder, env=user.environment | {"PATH": path}, capture_output=True)
    assert (result.returncode, b"Run: sudo " in result.stdout, b"apparmor_parser" in result.stdout) == (1, True, True)
