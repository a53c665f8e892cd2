"""Finding programs. A relative entry in PATH, or an empty one, would let the current folder supply them."""

import os
import shutil


def search_path() -> str:
    """Return PATH without its relative entries."""
    return os.pathsep.join(filter(os.path.isabs, os.get_exec_path())) or os.defpath


def find_program(name: str) -> str | None:
    return shutil.which(name, path=search_path())
