"""What a test needs of the machine. Without it the test skips, except in CI, which must have everything."""

import os
import shutil
from importlib.util import find_spec
from pathlib import Path

import pytest


def unavailable(why):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(why)


def need_root():
    if not hasattr(os, "unshare") or os.geteuid() != 0:
        unavailable("network namespaces need Linux and root")


def need_module(name):
    if not find_spec(name):
        unavailable(f"the Python module {name} is not installed")


def need_programs(*names):
    if missing := [name for name in names if not shutil.which(name)]:
        unavailable(f"not installed: {', '.join(missing)}")


def conda_program(prefix, page, name):
    """Return the path of a program in that folder of `.venv`, or else on the PATH. `page` says how to install it."""
    if not (
        path := shutil.which(name, path=Path(__file__).parents[2] / ".venv" / prefix / "bin") or shutil.which(name)
    ):
        unavailable(f"{name} is not installed. {page} says how to get it")
    return path
