"""The profile as data. tests/system/docker runs workloads under it."""

import json
import subprocess

import pytest

from egressgate.netpolicy.checks.probes.limits_probe import _CALLS
from tests.lab.needs import need_programs
from tests.lab.process import ROOT

PROFILE = json.loads((ROOT / "compose/seccomp.json").read_text())
ALLOWED = {name for entry in PROFILE["syscalls"] if entry["action"] == "SCMP_ACT_ALLOW" for name in entry["names"]}


def number(architecture, name):
    need_programs("scmp_sys_resolver")
    return int(subprocess.check_output(["scmp_sys_resolver", "-a", architecture, name]))


def test_it_denies_by_default_and_allows_none_of_the_dangerous_calls():
    assert PROFILE["defaultAction"] == "SCMP_ACT_ERRNO"
    assert [entry["architecture"] for entry in PROFILE["archMap"]] == ["SCMP_ARCH_X86_64", "SCMP_ARCH_AARCH64"]
    more = {"umount2", "fsopen", "move_mount", "open_tree", "chroot", "io_uring_enter", "userfaultfd", "pidfd_getfd"}
    assert ALLOWED & (_CALLS.keys() | more) == {"clone"}


@pytest.mark.parametrize(("architecture", "column"), [("x86_64", 0), ("aarch64", 1)])
def test_the_probes_numbers_are_libseccomps(architecture, column):
    assert {name: call[column] for name, call in _CALLS.items()} == {
        name: number(architecture, name) for name in _CALLS
    }


def test_every_name_is_a_real_call_and_arm64_has_what_replaces_the_old_ones():
    assert {name for name in ALLOWED if number("x86_64", name) < 0} <= {"fchmodat2"}  # Newer than some libseccomps.
    modern = (
        "openat newfstatat ppoll pselect6 dup3 pipe2 epoll_pwait faccessat mkdirat unlinkat renameat readlinkat clone"
    )
    assert all(name in ALLOWED and number("aarch64", name) >= 0 for name in modern.split())
