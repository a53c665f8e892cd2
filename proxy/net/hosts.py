"""The hosts file, read again when it changes."""

from contextlib import suppress
from pathlib import Path

from egressgate.proxy.common.stamps import Stamp, stamp
from egressgate.proxy.policy.destination import Address, Host, Malformed, parse_address, parse_host


class HostsFile:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._stamp: Stamp = None
        self._names: dict[Host, dict[Address, None]] = {}
        self.refresh()

    def get(self, name: str) -> tuple[Address, ...]:
        return tuple(self._names.get(name, ()))

    def refresh(self) -> None:
        """This blocks, and may run in a thread."""
        if (current := stamp(self._path)) == self._stamp:
            return
        try:
            text = self._path.read_text("utf-8-sig", errors="replace") if current else ""
        except OSError:
            return
        known: dict[Host, dict[Address, None]] = {}
        for line in text.split("\n"):  # `splitlines` would also end a comment at a form feed or U+2028.
            address, *names = line.partition("#")[0].split() or [""]
            for name in names:
                with suppress(Malformed):
                    parsed = parse_address(address)
                    known.setdefault(parse_host(name), {})[parsed] = None
        self._stamp, self._names = current, known
