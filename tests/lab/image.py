"""A base image made of this machine's own files, because no image can be pulled where CI runs."""

import hashlib
import json
import re
import shutil
import subprocess
import sys
import sysconfig
import tarfile
from io import BytesIO
from pathlib import Path

from tests.lab.needs import need_programs
from tests.lab.process import ROOT

BASE = "egressgate-tests/base"
PROMETHEUS = "egressgate-tests/prometheus"
GRAFANA = "egressgate-tests/grafana"
PROGRAMS = [
    "sh",
    "bash",
    "cat",
    "cp",
    "date",
    "env",
    "id",
    "ls",
    "rm",
    "sleep",
    "touch",
    "git",
    "curl",
    "ip",
    "redis-server",
]
PROGRAMS += ["chmod", "ln", "mkdir", "mv", "nc", "tar", "true", "sync", "test"]
PROGRAMS += ["basename", "dirname", "git-lfs", "sed", "uname"]  # For Git LFS, and for git's and husky's scripts.
PROGRAMS += [
    f"ip{six}tables{kind}{tool}"
    for six in ("", "6")
    for kind in ("", "-nft", "-legacy")
    for tool in ("", "-save", "-restore")
]
_UNUSED = re.compile(r"/(test|idlelib|tkinter|config-3[^/]*|site-packages/(?!pip)[^/]+)(/|$)|\.opt-\d\.pyc$|_tkinter")


def wheels():
    """The locked dependencies, so that the real Dockerfile builds with no network."""
    lock = ROOT / "requirements/runtime.lock"
    folder = ROOT / ".venv/wheels" / hashlib.sha256(lock.read_bytes() + sys.version.encode()).hexdigest()[:12]
    if not (folder / "complete").exists():
        download = ["pip", "download", "--quiet", "--no-deps", "--require-hashes", "-r", lock, "--dest", folder]
        subprocess.run([sys.executable, "-m", *download], check=True)
        (folder / "complete").touch()
    return folder


def import_base(client, scratch):
    need_programs(*PROGRAMS)
    python, library = Path(sys.executable).resolve(), Path(sysconfig.get_path("stdlib"))
    git = Path(subprocess.check_output(["git", "--exec-path"], text=True).strip())
    files = {Path("/bin") / name: Path(shutil.which(name)) for name in PROGRAMS} | {python: python}
    files |= {Path(f"/bin/git-{name}-pack"): files[Path("/bin/git")] for name in ("upload", "receive")}
    own = [path for path in library.rglob("*") if path.is_file() and not _UNUSED.search(str(path))]
    extensions = [*Path("/usr/lib").glob("*/xtables/*"), git / "git-remote-http", git / "git-remote-https"]
    scripts = [git / name for name in ("git-submodule", "git-sh-setup", "git-sh-i18n")]
    files |= {path: path for path in [*own, *extensions, *scripts, *Path("/etc").glob("protocols")]}
    linked = [path for path in files.values() if path.suffix == ".so" or not path.is_relative_to(library)]
    needed = re.findall(r"(/\S+) \(0x", subprocess.run(["ldd", *linked], capture_output=True, text=True).stdout)
    runtime = [
        path
        for name in ("libstdc++.so.6", "libgcc_s.so.1", "libpthread.so.0", "libdl.so.2", "librt.so.1", "libutil.so.1")
        for path in Path("/lib").glob(f"*/{name}")
    ]
    files |= {Path(path): Path(path) for path in [*needed, *runtime]}
    files |= {Path("/wheels") / path.name: path for path in wheels().iterdir()}

    with tarfile.open(scratch / "base.tar", "w") as archive:
        first_copies = {}
        for inside, outside in files.items():
            real = outside.resolve()
            if (first := first_copies.setdefault(real, inside)) == inside:
                archive.add(real, str(inside))
            else:
                _add(archive, inside, type=tarfile.SYMTYPE, linkname=str(first))
        for name in ("python", "python3"):
            _add(archive, f"/bin/{name}", type=tarfile.SYMTYPE, linkname=str(python))
        _add(archive, "/tmp", type=tarfile.DIRTYPE, mode=0o1777)
        _add(archive, "/run", type=tarfile.DIRTYPE, mode=0o755)
        _add(archive, "/etc/passwd", b"root:x:0:0::/root:/bin/sh\n")
    settings = ["ENV PATH=/bin:/usr/local/bin PIP_NO_INDEX=1 PIP_FIND_LINKS=/wheels"]
    client.api.import_image_from_file(str(scratch / "base.tar"), repository=BASE, changes=settings)
    (scratch / "base.tar").unlink()


def build_monitoring(client):
    """The machine's own Prometheus, and a stand-in for Grafana, both on the base."""
    need_programs("prometheus")
    for tag, program, entrypoint in (
        (PROMETHEUS, Path(shutil.which("prometheus")), ["/program"]),
        (GRAFANA, ROOT / "tests/system/docker/grafana_stand_in.py", ["python", "/program"]),
    ):
        context = BytesIO()
        with tarfile.open(fileobj=context, mode="w") as archive:
            _add(archive, "program", program.read_bytes(), mode=0o755)
            _add(archive, "Dockerfile", f"FROM {BASE}\nCOPY program /\nENTRYPOINT {json.dumps(entrypoint)}".encode())
        context.seek(0)
        client.images.build(fileobj=context, custom_context=True, tag=tag, rm=True)


def _add(archive, name, data=b"", **attributes):
    entry = tarfile.TarInfo(str(name).lstrip("/"))
    entry.size = len(data)
    for attribute, value in attributes.items():
        setattr(entry, attribute, value)
    archive.addfile(entry, BytesIO(data))
