"""Building and installing the package as a user does, but offline: the locked wheels are the only index."""

import hashlib
import shutil
import subprocess
import sys
import sysconfig
from functools import cached_property
from pathlib import Path

from tests.lab import image
from tests.lab.needs import need_programs
from tests.lab.process import BIN, ROOT, clean_environment

TRIPPED = 99

# What an installation may read though it lies in the checkout: the interpreter, and the script that mypy runs in it.
_HARMLESS = (f"{sys.base_prefix}/", f"{sysconfig.get_path('purelib')}/mypy/")
# Every Python of an installation runs this first.
_TRIPWIRE = f"""
import os, sys

def watch(event, arguments):
    if event in ("open", "os.listdir", "os.scandir") and isinstance(arguments[0], (str, os.PathLike)):
        path = os.path.abspath(arguments[0]) + "/"
        if path.startswith({f"{ROOT}/"!r}) and not path.startswith({_HARMLESS!r}):
            os.write(2, f"The installed copy read {{path}}, in the checkout.".encode())
            os._exit({TRIPPED})

sys.addaudithook(watch)
"""


def succeed(*command, cwd, **environment):
    environment = clean_environment(**environment)
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=150)
    assert result.returncode == 0, f"status {result.returncode}: {result.stdout}{result.stderr}"
    return result.stdout


def build(project, target, into):
    """Build the `wheel` or the `sdist`, and return its path."""
    succeed(BIN / "hatchling", "build", "--target", target, "--directory", into, cwd=project)
    (built,) = into.iterdir()
    return built


def commit_tracked_files(repository):
    """A repository of what `git commit --all` would record, so that the tests need no commit first."""
    need_programs("git")
    for name in succeed("git", "-c", "safe.directory=*", "ls-files", "-z", cwd=ROOT).split("\0"):
        if (ROOT / name).is_file() or (ROOT / name).is_symlink():
            (repository / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, repository / name, follow_symlinks=False)
    author = ["-c", "user.name=tests", "-c", "user.email=tests@corp.example"]
    for words in (["init"], ["add", "--all", "--force"], [*author, "commit", "--message", "Snapshot"]):
        succeed("git", *words, cwd=repository, GIT_CONFIG_GLOBAL="/dev/null")
    return repository


class Installation:
    """A new environment that holds the package and what its metadata asks for, and nothing else."""

    def __init__(self, folder, requirement, cache):
        self.folder = folder
        self.python, self.command = folder / "bin/python", folder / "bin/egressgate"
        self.site = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
        self._uv = [BIN / "uv", "--quiet", "--no-config", "--cache-dir", cache]
        succeed(*self._uv, "venv", "--python", sys.executable, folder, cwd=folder.parent)
        self.install(requirement)
        (self.site / "tripwire.py").write_text(_TRIPWIRE)
        (self.site / "tripwire.pth").write_text("import tripwire\n")

    def install(self, *words):
        succeed(
            *(*self._uv, "pip", "install", "--python", self.python),
            *("--no-index", "--find-links", image.wheels(), "--no-build-isolation", *words),
            cwd=self.folder,
            PYTHONPATH=sysconfig.get_path("purelib"),  # This lends hatchling to a build, and to nothing after it.
        )

    @cached_property
    def files(self):
        """The digest of each of the package's files, by name."""
        (metadata,) = self.site.glob("egressgate-*.dist-info")
        paths = list((self.site / "egressgate").rglob("*"))
        paths += [metadata / name for name in ("METADATA", "entry_points.txt", "licenses/LICENSE")]
        return {
            str(path.relative_to(self.site)): hashlib.sha256(path.read_bytes()).hexdigest()
            for path in paths
            if path.is_file() and "__pycache__" not in path.parts
        }
