"""`egressgate run` and `egressgate.Sandbox`."""

import os
import re
import shutil
import signal
import subprocess
import threading
import time
from dataclasses import replace
from io import BytesIO

import pytest

from egressgate import EgressError, Sandbox
from egressgate.proxy.common.messages import MAX_AGE
from tests.lab.engine import USER
from tests.lab.image import BASE, wheels
from tests.lab.needs import need_programs
from tests.lab.process import BIN, policy_text
from tests.lab.stack import ORIGIN
from tests.lab.waiting import eventually

SANDBOX = Sandbox(BASE)


def sandboxes(engine):
    return engine.client.containers.list(all=True, filters={"name": "egressgate-sandbox-"}, ignore_removed=True)


def kits(stack):
    return list((stack.engine.folder / "home").glob(".egressgate-kit-*"))


def test_streams_and_the_exit_status_are_the_commands(stack):
    result = stack.egressgate("run", "--", "sh", "-c", "cat; echo oops >&2; exit 2", input="piped in")
    assert (result.returncode, result.stdout, result.stderr) == (2, "piped in", "oops\n")
    assert stack.egressgate("run", "no-such-program", "--timeout").returncode == 127
    for bad in (
        ["--timeout", "soon"],
        ["--bogus"],
        ["--image", "none.example/x"],
        ["--runtime", "nope"],
        ["--pids", "0"],
        ["-e", "HOME"],
    ):
        result = stack.egressgate("run", *bad, "--", "id")
        assert (result.returncode, "Traceback" in result.stderr) == (125, False), result.stderr
    assert sandboxes(stack.engine) == []


def test_none_of_the_hosts_environment_comes_along(stack):
    config = stack.engine.folder / "home/.docker/config.json"
    config.parent.mkdir(exist_ok=True)
    config.write_text('{"proxies": {"default": {"ftpProxy": "http://user:hunter2@corp.example"}}}')
    try:
        said = stack.ok("run", "--env", "GIVEN=a=b", "--", "env", API_KEY="hunter2")
    finally:
        config.unlink()
    assert "hunter2" not in said
    assert {"GIVEN=a=b", "HOME=/home/sandbox"} <= set(said.splitlines())
    assert re.search(r"^https_proxy=http://sandbox-\w+:egt_\w+@10.213.0.2:3128$", said, re.M)


def test_on_exit_it_lists_what_was_refused_and_the_rule_for_it(stack):
    script = (
        "curl -s http://origin:8000; for _ in 1 2; do curl -s https://cdn.test; done; curl -s --noproxy '*' direct.test"
    )
    result = stack.egressgate("run", "--", "sh", "-c", script)
    assert result.stdout == "from the origin"
    assert result.stderr.splitlines()[:2] == [
        "egressgate: refused cdn.test:443 (default_deny), 2 times",
        "  To allow it: egressgate allow cdn.test:443",
    ]
    assert "refused direct.test (direct_dns)" in result.stderr
    assert stack.egressgate("run", "--", "id").stderr == ""


def test_the_python_api(stack):
    result = SANDBOX.run(["sh", "-c", "cat; curl -sS https://cdn.test"], stdin="hello")
    assert (result.exit_code, result.stdout, result.timed_out, "403" in result.stderr) == (56, "hello", False, True)
    assert [(r.host, r.port, r.reason, r.suggestion) for r in result.refused] == [
        ("cdn.test", 443, "default_deny", '"cdn.test:443"')
    ]
    flood = SANDBOX.run(["python", "-c", "print('x' * 11 * 2**20)"])
    assert (len(flood.stdout), flood.truncated) == (10 * 2**20, True)
    hog = replace(SANDBOX, memory="32MiB").run(["python", "-c", "b'x' * 2**27"])
    assert (hog.exit_code, hog.out_of_memory) == (137, True)
    with pytest.raises(EgressError, match="list of words"):
        SANDBOX.run("ls -l")


def test_a_timeout_is_124_and_the_container_is_gone(stack):
    result = stack.egressgate("run", "--timeout", "1s", "--", "sh", "-c", "trap '' TERM; echo started; sleep 100")
    assert (result.returncode, result.stdout, "killed after 1s" in result.stderr) == (124, "started\n", True)
    assert sandboxes(stack.engine) == []


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL], ids=["SIGINT", "SIGKILL"])
def test_the_container_does_not_outlive_its_owner(stack, how):
    command = stack.command(BIN / "egressgate", "run", "--", "sh", "-c", "echo; sleep 100")
    with subprocess.Popen(command, env=stack.environment, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as owner:
        owner.stdout.readline()
        assert len(sandboxes(stack.engine)) == 1
        assert [kit.stat().st_mode & 0o777 for kit in kits(stack)] == [0o700]
        owner.send_signal(how)
    eventually(lambda: sandboxes(stack.engine) == [])
    eventually(lambda: kits(stack) == [])
    eventually(lambda: stack.ok("token", "list") == "There are no tokens.\n")


def test_only_the_output_folder_the_home_and_tmp_can_be_written(stack):
    (stack.folder / ".env").write_text("KEY=hunter2")
    script = """
        cat egress.yaml .env .egressgate/admin-token; ls .egressgate && echo listed
        for place in / /workspace /workspace/.egressgate /output /tmp ~; do touch $place/new && echo wrote $place; done
    """
    try:
        result = stack.egressgate("run", "--workspace", ".", "--output", "out", "--", "sh", "-c", script)
    finally:
        (stack.folder / ".env").unlink()
    policy = (stack.folder / "egress.yaml").read_text()
    assert result.stdout == policy + "wrote /output\nwrote /tmp\nwrote /home/sandbox\n"
    assert result.stderr.startswith("egressgate: left out: .env (a credential).")
    assert stack.engine.client.volumes.list() == []
    assert (stack.folder / "out/new").stat().st_uid == USER
    assert "Docker socket" in stack.egressgate("run", "--output", stack.engine.folder, "--", "id").stderr
    stack.ok("run", "--workspace", "out:rw", "--", "rm", "new")


def test_the_stacks_files_are_protected_from_any_folder_and_after_a_rename(stack, project, cleanup):
    def refusal(folder, *flags):
        result = project.egressgate("run", "--workspace", f"{folder}:rw", *flags, "--", "id")
        return (result.returncode, result.stdout) == (125, "") and result.stderr

    def is_held_back(folder, *flags):
        result = project.egressgate("run", "--workspace", f"{folder}:rw", *flags, "--", "sh", "-c", "echo >ml.yaml")
        return "held back: ml.yaml (governs" in result.stderr and "ml.test" in (folder / "ml.yaml").read_text()

    policy, teams = stack.folder / "egress.yaml", stack.folder / "teams"
    teams.mkdir()
    cleanup.callback(shutil.rmtree, teams)
    (teams / "ml.yaml").write_text("egress: {allow: [ml.test]}")
    (teams / "notes").touch()
    for path in (teams, teams / "ml.yaml"):
        os.chown(path, USER, USER)
    before, loads = policy.read_text(), len(stack.records("policy"))
    cleanup.callback(policy.write_text, before)
    policy.write_text(policy_text([ORIGIN], include=["teams/ml.yaml"]))
    eventually(lambda: len(stack.records("policy")) > loads)
    assert is_held_back(teams, "--network", "none")
    project.ok("run", "--network", "none", "--output", "out", "--", "touch", "/output/new")

    moved = stack.folder.rename(project.folder / "moved")
    cleanup.callback(moved.rename, stack.folder)
    token = ("--network", "none", "--admin-token-file", moved / ".egressgate/admin-token")
    assert "has since been moved" in refusal(moved / "teams", "--network", "none")
    assert is_held_back(moved / "teams", *token)
    project.ok("run", *token, "--output", "out", "--", "id")


def test_an_engine_that_shares_only_some_folders(stack, project, cleanup):
    def unshare(folder):
        inside = ["nsenter", "--target", str(stack.engine.process.pid), "--mount"]
        subprocess.run([*inside, "mount", "-t", "tmpfs", "none", folder], check=True)
        cleanup.callback(subprocess.run, [*inside, "umount", folder], check=True)

    unshare(project.folder)
    said = stack.ok("run", "--", "sh", "-c", "id -un; cat /etc/egressgate/apt.conf", TMPDIR=str(project.folder))
    assert said.startswith("sandbox\nAcquire::http::Proxy")
    assert (kits(stack), list(project.folder.iterdir())) == ([], [])
    result = stack.egressgate("run", "--output", f"{project.folder}/out:direct", "--", "id")
    assert (result.returncode, "engine cannot see" in result.stderr) == (125, True), result.stderr
    unshare(stack.engine.folder / "home")
    result = stack.egressgate("run", "--", "id")
    assert (result.returncode, "set HOME" in result.stderr, kits(stack)) == (125, True, []), result.stderr


def test_a_kit_has_no_other_place_than_the_home(stack, project):
    result = stack.egressgate("run", "--", "id", HOME="/nonexistent", TMPDIR=str(project.folder))
    assert (result.returncode, "Set HOME" in result.stderr, result.stdout) == (125, True, ""), result.stderr


def test_an_images_volumes_and_entry_point_do_not_apply(stack, engine):
    dockerfile = BytesIO(f'FROM {BASE}\nVOLUME /data\nENTRYPOINT ["sleep", "100"]'.encode())
    built, _ = engine.client.images.build(fileobj=dockerfile, rm=True)
    assert "tmpfs /data tmpfs" in Sandbox(built.id).run(["cat", "/proc/mounts"]).stdout


def test_real_work_runs_under_the_seccomp_profile_and_a_compiled_wheel_imports(stack):
    site = stack.folder / "site"
    shutil.copy(next(wheels().glob("msgspec-*")), site)
    git = "git -c user.name=test -c user.email=test@example.test"
    prepare = f"mkdir -p wheels; mv *.whl wheels; git init -q w; {git} -C w commit -q --allow-empty -m First"
    subprocess.run(
        f"{prepare}; git clone -q --bare w repo.git; git -C repo.git update-server-info",
        shell=True,
        cwd=site,
        check=True,
    )
    python = """
import asyncio, concurrent.futures as futures, msgspec._core, multiprocessing, sqlite3, subprocess
with futures.ThreadPoolExecutor(8) as threads, multiprocessing.Pool(2) as processes:
    sums = [sum(pool.map(abs, range(5))) for pool in (threads, processes)]
    print(*sums, asyncio.run(asyncio.sleep(0.01, "slept")))
print(msgspec._core.__file__)
"""
    script = f"""
        python -m pip install -q --disable-pip-version-check --trusted-host origin -f http://origin:8000/wheels/ msgspec
        git clone -q http://origin:8000/repo.git; cd repo; {git} commit -q --allow-empty -m Second
        git log --format=%s | cat
        python -c "$0"
    """
    said = stack.ok("run", "--env", "PIP_FIND_LINKS=", "--", "bash", "-ec", script, python).splitlines()
    assert said[:3] == ["Second", "First", "10 10 slept"]
    assert said[3].startswith("/home/sandbox/.local/")
    assert said[3].endswith(".so")


def test_it_does_not_start_on_a_network_that_is_not_fenced(unguarded):
    def refusal(*flags, **options):
        result = unguarded.egressgate("run", *flags, "--", "id", **options)
        return result.returncode == 125 and "uid" not in result.stdout and result.stderr

    assert "not internal" in refusal("--network", "egressgate-outside")
    assert "no Docker network nothing" in refusal("--network", "nothing")
    unguarded.engine.host.sh("ip6tables -t mangle -F")
    assert "IPv6 rules for eg-egressgate are missing" in refusal(root=True)
    assert "no guard has reported" in eventually(refusal)


def test_it_waits_for_a_guard_that_is_late(stack):
    guard = stack.service("guard")
    guard.pause()
    (resuming := threading.Timer(MAX_AGE + 5, guard.unpause)).start()
    try:
        time.sleep(MAX_AGE)
        assert stack.ok("run", "--", "sh", "-c", "echo ran") == "ran\n"
    finally:
        resuming.join()


def test_network_none_needs_no_stack(project):
    said = project.ok("run", "--network", "none", "--", "sh", "-c", "ls /sys/class/net; env")
    assert ("eth0" in said, "PROXY" in said, "lo\n" in said) == (False, False, True)


def test_gvisor_reaches_the_proxy(stack):
    need_programs("runsc")
    said = stack.ok("run", "--runtime", "runsc", "--", "sh", "-c", "cat /proc/version; curl -sS http://origin:8000")
    assert said.endswith("from the origin")
    assert os.uname().release not in said


def test_a_program_that_knows_no_proxy_gets_through_by_name_and_by_a_listen_port(stack, cleanup):
    code = """
import http.client, pwd, os, sys
for place in sys.argv[1:]:
    try:
        (client := http.client.HTTPConnection(place, timeout=5)).request("GET", "/")
        print(client.getresponse().read().decode())
    except OSError as error:
        print(type(error).__name__)
print(pwd.getpwuid(os.getuid()).pw_name, os.environ["HTTP_PROXY"] in open("/etc/apt/apt.conf.d/90egressgate").read())
"""

    def transparent_ports():
        return set(
            re.findall(
                r"-p tcp .*--dport (\d+)", stack.engine.host.sh("iptables -t mangle -S EGRESSGATE-eg-egressgate")
            )
        )

    policy, drift = stack.folder / "egress.yaml", len(stack.records("firewall"))
    before = policy.read_text()
    cleanup.callback(policy.write_text, before)
    policy.write_text(policy_text([ORIGIN | {"listen": 8000}, ORIGIN | {"host": "web", "port": 80}]))
    web = stack.engine.client.containers.run(
        BASE, ["python", "-m", "http.server", "80"], name="web", network="egressgate-outside", detach=True
    )
    cleanup.callback(web.remove, force=True)
    eventually(lambda: transparent_ports() == {"3128", "53", "80", "443", "8000"})
    result = SANDBOX.run(["python", "-c", code, "origin:8000", "web", "other:8000"])
    assert result.stdout.startswith("from the origin\n<!DOCTYPE HTML>")
    assert result.stdout.endswith("gaierror\nsandbox True\n")
    assert [(refusal.host, refusal.suggestion) for refusal in result.refused] == [("other", '"other"')]
    assert stack.egressgate("net", "status", root=True).returncode == 0
    policy.write_text(before)
    eventually(lambda: transparent_ports() == {"3128", "53", "80", "443"})
    assert len(stack.records("firewall")) == drift


def test_a_sandbox_can_read_the_settings_that_name_its_indexes(stack, cleanup):
    policy, loads = stack.folder / "egress.yaml", len(stack.records("policy"))
    indexes = {each: f"https://{each}.test/index" for each in ("pypi", "npm", "cargo")}
    rules = [{"host": f"{each}.test", "packages": {"ecosystem": each, "index": url}} for each, url in indexes.items()]
    cleanup.callback(policy.write_text, policy.read_text())
    policy.write_text(policy_text([ORIGIN, *rules]))
    eventually(lambda: len(stack.records("policy")) > loads)
    script = "cat ${XDG_CONFIG_DIRS%%:*}/uv/uv.toml $NPM_CONFIG_GLOBALCONFIG /.cargo/config.toml"
    assert re.findall(r"https://[\w./]+index", stack.ok("run", "--", "sh", "-ec", script)) == [*indexes.values()]
