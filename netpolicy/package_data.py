"""Finding the files that are not Python. A wheel has them in `netpolicy/data`, and a checkout has them at its root."""

from pathlib import Path

PACKAGE = Path(__file__).parent.parent
"""The folder of the `egressgate` package."""


def data_path(name: str) -> Path:
    """Return the path of a file or folder, given its name relative to the repository's root."""
    in_wheel = PACKAGE / "netpolicy/data" / name
    # An editable install reaches the package through a link.
    return in_wheel if in_wheel.exists() else PACKAGE.resolve().parent / name
