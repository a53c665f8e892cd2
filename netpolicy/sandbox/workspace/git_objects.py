"""Carrying git's objects, and Git LFS's files, between the user's repository and the copy.

They go in as files. Those that come out wait, unchecked, in a bare repository of the record's, the *store*, and reach
the user's only through git's strict import.
"""

import hashlib
import os
import re
import tempfile
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from pathlib import Path

from egressgate.netpolicy.sandbox.workspace import git, storage
from egressgate.netpolicy.sandbox.workspace.entry import UNSURE, EntryStamp, stamp_of
from egressgate.netpolicy.sandbox.workspace.git import Checkout
from egressgate.netpolicy.sandbox.workspace.git_folder import GitFolder
from egressgate.netpolicy.sandbox.workspace.record import ChangeRecord
from egressgate.netpolicy.sandbox.workspace.tree import Tree, join
from egressgate.proxy.common.git import GitFailed

BORROWED = "objects/pack/borrowed"
"""The start of the names of the packs that hold what a `--shared` clone uses of another repository's objects."""

_LOOSE = re.compile(r"objects/[0-9a-f]{2}/[0-9a-f]{38,62}")
_PACKED = re.compile(r"objects/pack/\w+-[0-9a-f]+\.(pack|idx|rev|promisor|mtimes)")
_LARGE = re.compile(r"lfs/objects/([0-9a-f]{2})/([0-9a-f]{2})/\1\2[0-9a-f]{60}")
_OLD_MISTAKES = "zeroPaddedFilemode badEmail badName badDate badTimezone missingSpaceBeforeDate missingTaggerEntry"
_STRICT = "--strict=" + ",".join(f"{name}=ignore" for name in _OLD_MISTAKES.split())
"""Real histories have these, and they harm nothing."""
_FEW_OBJECTS = 100
_ATTEMPTS = 5


def files_in(tree: Tree, common: str) -> dict[str, EntryStamp]:
    """Return whatever is in a git folder's folders of objects."""
    folders = ("objects", "lfs/objects")
    return {f"{folder}/{name}": stamp for folder in folders for name, stamp in tree.files(join(common, folder))}


def holds_objects(name: str) -> bool:
    return any(form.fullmatch(name) for form in (_LOOSE, _PACKED, _LARGE))


def put(source: Tree, name: str, target: Tree, path: str) -> EntryStamp:
    """Copy a file so that it appears whole, and return its new stamp."""
    entry = target.entry(path, make=True)
    draft = entry._replace(name="tmp_egressgate")
    draft.remove()
    source.entry(name).copy_to(draft, target.owner)
    draft.move_to(entry)
    return stamp_of(entry.status()) or UNSURE


def copy_in(checkout: Checkout, inner: GitFolder, copied: dict[str, EntryStamp]) -> None:
    """Give the copy the user's files of objects that it lacks, and add their stamps to `copied`."""
    present = files_in(inner.copy, inner.common)
    intact = {name for name, stamp in copied.items() if present.get(name) == stamp}
    with Tree(checkout.common) as source:
        for _ in range(_ATTEMPTS):  # The user's `git gc` may be moving objects to a pack that was not listed.
            missing = filter(holds_objects, files_in(source, "").keys() - intact)
            with suppress(FileNotFoundError):
                for name in _indexes_last(missing):
                    copied[name] = put(source, name, inner.copy, f"{inner.common}/{name}")
                    intact.add(name)
                return
    raise GitFailed("its objects are being repacked")


def borrows(checkout: Checkout) -> bool:
    return (checkout.common / "objects/info/alternates").exists() or (checkout.common / "objects").is_symlink()


def pack_in(
    checkout: Checkout, inner: GitFolder, tips: Collection[str], had: Collection[str], copied: dict[str, EntryStamp]
) -> None:
    """Give the copy what some tips need beyond those that it `had`, and no other object of a lender's."""
    wanted = git.lines([*tips, *(f"^{tip}" for tip in had)])
    objects = checkout.git("rev-list", "--objects", "--ignore-missing", "--stdin", stdin=wanted)
    with git.scratch(checkout, inner.copy.root.parent) as folder, Tree(folder) as source:
        git.run(folder, "pack-objects", "--quiet", "--non-empty", f"{folder}/{BORROWED}", stdin=os.fsencode(objects))
        for name in _indexes_last(filter(holds_objects, files_in(source, ""))):
            copied[name] = put(source, name, inner.copy, f"{inner.common}/{name}")


def store_of(record: ChangeRecord, path: str, object_format: str, lender: Checkout | None) -> Path:
    """Return the store for the repository at `path`, which is made if need be."""
    store = git.bare(place_of_store(record, path), object_format, lender)
    (store / "path").write_bytes(os.fsencode(path))
    return store


def place_of_store(record: ChangeRecord, path: str) -> Path:
    return record.place / "git" / storage.key_of(path)


def copy_out(inner: GitFolder, store: Path, users: Collection[str]) -> None:
    """Put the copy's files of objects in the store, but for the `users`. A pack's index is made afresh."""
    with Tree(store) as target:
        for name in files_in(inner.copy, inner.common).keys() - files_in(target, "").keys() - set(users):
            path = f"{inner.common}/{name}"
            with suppress(FileNotFoundError, GitFailed):  # Whatever needs a missing or a broken object is refused.
                if _LOOSE.fullmatch(name) or _LARGE.fullmatch(name):
                    put(inner.copy, path, target, name)
                    if not target.read(name, 1):  # Git would follow a link.
                        target.remove(name)
                elif _PACKED.fullmatch(name) and name.endswith(".pack") and inner.copy.read(path, 4) == b"PACK":
                    with inner.copy.entry(path).open() as pack:
                        git.run(store, "index-pack", "--stdin", stdin=pack)


def import_from(store: Path, checkout: Checkout, tips: Collection[str], known: Collection[str]) -> None:
    """Give the user's repository all that some tips need. If any of it is missing or malformed, give it nothing."""
    wanted = git.lines([*tips, *(f"^{commit}" for commit in known)])
    with git.scratch(checkout, store) as quarantine, tempfile.TemporaryFile(dir=quarantine) as pack:
        git.run(store, "pack-objects", "--revs", "--stdout", "--quiet", stdin=wanted, stdout=pack)
        count = int.from_bytes(os.pread(pack.fileno(), 4, 8))
        pack.seek(0)
        walk = ("rev-list", "--objects", "--quiet", "--stdin")
        if any(checkout.common.glob("objects/pack/*.promisor")):  # A partial clone may lack what it was promised.
            git.run(quarantine, "index-pack", "--stdin", "--fsck-objects", stdin=pack)
            git.run(quarantine, "-c", "remote.origin.promisor=true", *walk, "--missing=allow-promisor", stdin=wanted)
        else:
            reading = ("unpack-objects", "-q") if count < _FEW_OBJECTS else ("index-pack", "--stdin")
            git.run(quarantine, *reading, _STRICT, stdin=pack)
            git.run(quarantine, *walk, stdin=wanted)
        _deliver(quarantine, "objects", checkout, holds_objects)
    _deliver(store, "lfs", checkout, lambda name: name.endswith(_sha256(store / name)))


def _deliver(repository: Path, folder: str, checkout: Checkout, is_sound: Callable[[str], bool]) -> None:
    """Give the user's git folder the sound files that it lacks of one of our folders."""
    with Tree(repository) as source, Tree.of_user(checkout.common) as common:
        names = _indexes_last(name for name, _ in source.files(folder))
        if not names:
            return
        if not common.status(folder):
            common.folder(folder, make=True)
        with Tree.of_user((checkout.common / folder).resolve()) as target:
            for name in names:
                if not target.status(name) and is_sound(f"{folder}/{name}"):
                    source.entry(f"{folder}/{name}").copy_to(target.entry(name, make=True), target.owner, durable=True)


def _indexes_last(names: Iterable[str]) -> list[str]:
    """Git takes a pack into use as soon as it finds the index."""
    return sorted(names, key=lambda name: (name.endswith(".idx"), name))


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
