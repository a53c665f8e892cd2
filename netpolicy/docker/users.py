"""Choosing a container's user. It is never root, and if possible the caller can read the files that it writes."""

import os
from pathlib import Path
from typing import NamedTuple


class User(NamedTuple):
    uid: int
    gid: int

    def __str__(self) -> str:
        return f"{self.uid}:{self.gid}"


FALLBACK_USER = User(65532, 65532)


def unprivileged_user(*folders: Path) -> User:
    """Return the calling user. For root, return the first owner of these folders who is not root."""
    if os.geteuid() != 0:
        return User(os.geteuid(), os.getegid() or FALLBACK_USER.gid)
    owners = (folder.stat() for folder in folders if folder.exists())
    return next((User(s.st_uid, s.st_gid or FALLBACK_USER.gid) for s in owners if s.st_uid), FALLBACK_USER)
