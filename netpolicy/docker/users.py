"""Who a container runs as: never root, and if possible someone whose files the caller can read."""

import os
from pathlib import Path
from typing import NamedTuple


class User(NamedTuple):
    uid: int
    gid: int

    def __str__(self) -> str:
        return f"{self.uid}:{self.gid}"


NOBODY_IN_PARTICULAR = User(65532, 65532)


def unprivileged_user(*folders: Path) -> User:
    """The caller; or, for root, the first owner of these folders who is not root."""
    if os.geteuid() != 0:
        return User(os.geteuid(), os.getegid() or NOBODY_IN_PARTICULAR.gid)
    owners = (folder.stat() for folder in folders if folder.exists())
    return next(
        (User(s.st_uid, s.st_gid or NOBODY_IN_PARTICULAR.gid) for s in owners if s.st_uid), NOBODY_IN_PARTICULAR
    )
