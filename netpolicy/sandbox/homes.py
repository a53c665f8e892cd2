"""Home folders that outlast their sandboxes, in the user's XDG state folder.

A sandbox controls all that is in its home. So the host follows no link there, and nothing is mounted inside one, since
the way to a mount would be made through whatever links an earlier sandbox had left. Sandboxes that name one home share
it, as a user's shells do, and nothing that belongs to a single run is kept in it.
"""

import fcntl
import os
import re
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePath

from egressgate.netpolicy.docker.users import User
from egressgate.netpolicy.sandbox.kept_taints import clear_marks, load_marks, place_of
from egressgate.netpolicy.sandbox.workspace import storage
from egressgate.netpolicy.sandbox.workspace.entry import FolderEntry
from egressgate.netpolicy.sandbox.workspace.tree import Tree
from egressgate.proxy.common.errors import SetupError, escaped_error
from egressgate.proxy.common.trust import users_state_folder

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,127}")


def homes_folder() -> Path:
    return Path(os.path.realpath(users_state_folder() / "homes"))


def all_homes() -> list["Home"]:
    return [Home(folder.name) for folder in sorted(homes_folder().glob("*")) if _NAME.fullmatch(folder.name)]


class Home:
    """A lasting home, which is made when it is first used. Paths are relative to its top."""

    def __init__(self, name: str) -> None:
        if not _NAME.fullmatch(name):
            raise SetupError(
                f"{name!r} cannot name a home. Give a name such as dev, and not a path: up to 128 letters, digits, "
                "dots, dashes and underscores, with a letter or a digit first."
            )
        self.name, self.folder = name, homes_folder() / name

    def read(self, path: str) -> bytes:
        """Return up to 1 MiB of a regular file, or nothing if there is none. A sandbox may have written it."""
        with suppress(OSError), Tree(self.folder) as tree:
            return tree.read(_checked(path))
        return b""

    def write(self, path: str, content: bytes) -> None:
        """Put a file in place of any file or link that is there. A running sandbox never sees a part of it."""
        self._replace(path, lambda tree, draft: tree.create(draft, content))

    def link(self, path: str, target: PurePath) -> None:
        """Put a link in place of any file or link that is there. Only sandboxes follow it."""

        def make(tree: Tree, draft: str) -> FolderEntry:
            entry = tree.entry(draft, make=True)
            os.symlink(target, entry.name, dir_fd=entry.folder)
            entry.give_to(tree.owner)
            return entry

        self._replace(path, make)

    @contextmanager
    def used_by(self, user: User) -> Iterator[None]:
        """Make the home ready for a sandbox of this user, and keep it from being removed until the block ends."""
        with self._locked(fcntl.LOCK_SH):
            with self._explained("use it"):
                self._make()
                if os.geteuid() == 0:
                    self._give_to(user)
            yield

    @property
    def is_in_use(self) -> bool:
        with suppress(BlockingIOError), self._locked(fcntl.LOCK_EX | fcntl.LOCK_NB):
            return False
        return True

    def remove(self) -> None:
        if not self.folder.exists():
            raise SetupError(f"There is no home named {self.name}. `egressgate homes list` shows those that there are.")
        try:
            with self._locked(fcntl.LOCK_EX | fcntl.LOCK_NB), self._explained("remove it"):
                storage.remove(self.folder)
                clear_marks([mark for mark in load_marks() if mark.place == place_of(self.folder)])
        except BlockingIOError:
            raise SetupError(f"A sandbox is using the home {self.name}. Stop it first.") from None

    def _make(self) -> None:
        self.folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.folder.mkdir(mode=0o700, exist_ok=True)
        with Tree(self.folder.parent) as homes:
            homes.entry(self.name).unlock()

    def _replace(self, path: str, make: Callable[[Tree, str], FolderEntry]) -> None:
        place = PurePath(_checked(path))
        with self._explained(f"write {path}"):
            self._make()
            with Tree.of_user(self.folder) as tree:
                draft = make(tree, str(place.with_name(f".egressgate-{secrets.token_hex(8)}")))
                try:
                    draft.move_to(FolderEntry(draft.folder, place.name))
                finally:
                    draft.remove()

    def _give_to(self, user: User) -> None:
        """Hand over a home that root has made. Once a sandbox has had it, it keeps its owner."""
        owner = self.folder.lstat().st_uid
        if owner == 0:
            for _, folders, files, descriptor in os.fwalk(self.folder):
                for name in (*folders, *files):
                    FolderEntry(descriptor, name).give_to(user)
            os.chown(self.folder, *user)
        elif owner != user.uid:
            raise SetupError(
                f"The home {self.name} belongs to user {owner}, but this sandbox runs as {user.uid}. "
                "Choose another name."
            )

    @contextmanager
    def _locked(self, how: int) -> Iterator[None]:
        """Hold a lock that is beside the home, where no sandbox can take it."""
        with self._explained("use it"):
            self.folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            lock = self.folder.with_name(f".{self.name}.lock").open("ab")
        with lock:
            fcntl.flock(lock, how)
            yield

    @contextmanager
    def _explained(self, doing: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise escaped_error(
                f"The home {self.name} is in {self.folder}, and egressgate cannot {doing}: {error.strerror}. It "
                f"follows no link there. Mend that, or start afresh with `egressgate homes remove {self.name}`."
            ) from None


def _checked(path: str) -> str:
    if {"", ".", ".."}.intersection(path.split("/")) or "\0" in path:
        raise SetupError(f"{path!r} is not a path inside a home. Write it from the home's top, as in .config/tool.")
    return path
