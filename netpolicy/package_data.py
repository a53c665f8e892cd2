"""Files that are not Python. A wheel has them inside this package, and a checkout beside it."""

from pathlib import Path

PACKAGE = Path(__file__).parent.parent


def data_path(name: str) -> Path:
    in_wheel = PACKAGE / "netpolicy/data" / name
    return in_wheel if in_wheel.exists() else PACKAGE.parent / name
