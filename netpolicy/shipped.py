"""Files that are not Python. A wheel has them inside this package, and a checkout beside it."""

from pathlib import Path

PACKAGES = Path(__file__).parent.parent


def shipped(name: str) -> Path:
    in_wheel = PACKAGES / "netpolicy/data" / name
    return in_wheel if in_wheel.exists() else PACKAGES / name
