"""The tests' base image, with the everyday programs that the frameworks and their conformance tests call."""

import re
import shutil
import subprocess
import tarfile
from io import BytesIO

from tests.lab.image import BASE
from tests.lab.needs import need_programs

IMAGE = "egressgate-tests/everyday"
PROGRAMS = """
    basename chmod cut dirname env find grep gzip head ln mkdir mktemp mv printf ps readlink rmdir sed seq sort stat
    tail tar tee test tr uname wc whoami
""".split()  # noqa: SIM905


def build_image(client):
    need_programs(*PROGRAMS)
    files = {f"{folder}/{name}": shutil.which(name) for name in PROGRAMS for folder in ("/bin", "/usr/bin")}
    linked = subprocess.run(["ldd", *files.values()], capture_output=True, text=True).stdout
    files |= {path: path for path in re.findall(r"(/\S+) \(0x", linked)}
    with tarfile.open(fileobj=(context := BytesIO()), mode="w", dereference=True) as archive:
        for inside, path in files.items():
            archive.add(path, f"root{inside}")
        entry, dockerfile = tarfile.TarInfo("Dockerfile"), f"FROM {BASE}\nCOPY root /".encode()
        entry.size = len(dockerfile)
        archive.addfile(entry, BytesIO(dockerfile))
    context.seek(0)
    client.images.build(fileobj=context, custom_context=True, tag=IMAGE, rm=True)
    return IMAGE
