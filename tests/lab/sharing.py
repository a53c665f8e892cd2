"""Sharing folders with no sandbox. A test plays the sandbox, by using the host's end of each mount."""

import os
import secrets
from pathlib import Path

from egressgate.netpolicy.docker.users import User
from egressgate.netpolicy.sandbox.workspace.mounts import WORKSPACE, Guest, SharedFolder, ShareMode
from egressgate.netpolicy.sandbox.workspace.screen import Protection
from egressgate.netpolicy.sandbox.workspace.sharing import shared


def put(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def sharing(folder, *hidden, mode="ro", harmless=(), more=(), learn=Protection, name=None):
    own_name = f"sandbox-{secrets.token_hex(6)}"
    guest = Guest(id=own_name, name=name or own_name, user=User(os.getuid(), os.getgid()))
    return shared(
        [SharedFolder(Path(folder).resolve(), WORKSPACE, ShareMode(mode), hidden, harmless), *more], guest, learn
    )


def _mount_of(given, path):
    path = Path(WORKSPACE, path)
    mount = [each for each in given.mounts if path.is_relative_to(each.target)][-1]
    return mount, path.relative_to(mount.target)


def inside(given, path=""):
    """Return where the host has what the sandbox finds at a path, or None if a mount covers that."""
    mount, rest = _mount_of(given, path)
    return None if mount.source in (None, Path(os.devnull)) else mount.source / rest


def access(given, folder, path):
    """Try to read and change a file, and say how that went: "hidden", "read-only", "held" or "free"."""
    seen, own = inside(given, path), Path(folder, path)
    if seen is None or (own.exists() and not seen.exists()):
        return "hidden"
    if not _mount_of(given, path)[0].writable:
        return "read-only"
    put(seen, text := secrets.token_hex())
    given.step()
    return "free" if own.is_file() and own.read_text() == text else "held"


def attempt(folder, *hidden, of=("anything",), **options):
    """Share a folder, and return the `access` to each of the paths `of`."""
    with sharing(folder, *hidden, **options) as given:
        return " ".join(access(given, folder, path) for path in of)
