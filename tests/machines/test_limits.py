"""The process back end's limits under systemd and cgroup v2, with no flag."""

import json
import shlex

import pytest

pytestmark = [pytest.mark.timeout(1800), pytest.mark.xdist_group("machines")]

RUN = "egressgate run --backend process --network none"


def taking(mebibytes):
    return shlex.join(["python3", "-c", f"held = [b'x' * 2**20 for _ in range({mebibytes})]; print('took it')"])


def in_a_service(command, *properties):
    settings = " ".join(f"--property={each}" for each in properties)
    return f"systemd-run --quiet --wait --pipe --collect {settings} sh -c {shlex.quote(command)}"


@pytest.mark.parametrize("user", ["dev", "root"])
def test_a_sandbox_gets_a_scope_of_its_own_which_ends_with_it(guest, user):
    result = guest.run(f"{RUN} -- {taking(2200)}", user)
    assert (result.returncode, result.stdout) == (137, "")
    assert result.stderr == "egressgate: a process was killed for using more than 2 GiB. See --memory.\n"
    assert guest.ok("sleep 2; find /sys/fs/cgroup -name 'egressgate-*'") == ""


def test_verify_passes_for_an_ordinary_user(guest):
    script = "mkdir project; cd project; egressgate init >&2; egressgate verify --backend process --json || true"
    report = json.loads(guest.ok(script, "dev"))
    assert ([row for row in report["rows"] if row["outcome"] != "pass"], report["ok"]) == ([], True)


def test_in_a_delegated_service_it_stays_within_the_services_limit_too(guest):
    service = ("User=dev", "Delegate=yes", "MemoryMax=400M", "MemorySwapMax=0")
    own_limit = guest.run(in_a_service(f"{RUN} --memory 100MiB -- {taking(150)}", *service))
    assert (own_limit.returncode, "more than 100MiB" in own_limit.stderr) == (137, True), own_limit.stderr
    assert guest.ok(in_a_service(f"{RUN} -- {taking(150)}", *service)) == "took it\n"
    services_limit = guest.run(in_a_service(f"{RUN} -- {taking(600)}", *service))
    assert (services_limit.returncode, services_limit.stdout) == (137, "")


def test_with_no_user_manager_the_user_is_told_first_and_verify_fails(guest):
    guest.ok("useradd --create-home nobodys-login")
    service = ("User=nobodys-login", "WorkingDirectory=~")
    warning, output = guest.ok(in_a_service(f"{RUN} -- echo ran 2>&1", *service)).splitlines()
    assert ("has no limit on memory: systemd gave it no scope" in warning, output) == (True, "ran")
    result = guest.run(in_a_service("mkdir p; cd p; egressgate init; egressgate verify --backend process", *service))
    failed = {line.split()[1] for line in result.stdout.splitlines() if line.startswith("FAIL")}
    assert (result.returncode, failed) == (1, {"memory_limit", "swap_limit", "cpu_limit"}), result.stdout

    guest.ok("loginctl enable-linger nobodys-login; systemctl start user@$(id -u nobodys-login)")  # The warning's fix.
    assert guest.run(in_a_service(f"{RUN} --memory 100MiB -- {taking(150)}", *service)).returncode == 137
