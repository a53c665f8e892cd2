"""A probe and its control. A way out counts as closed only if the same probe gets through it from outside."""

import secrets
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from egressgate.netpolicy.verify.process.canaries import Canary, Terminal
from egressgate.netpolicy.verify.process.launch import Answer
from egressgate.netpolicy.verify.rows import Row, row

_NO_CONTROL = "the same probe did not succeed even outside a sandbox"


class Trial:
    def __init__(self) -> None:
        self._secret = f"verify-{secrets.token_hex(6)}"
        self.inside = self.control = Answer(doubt="the probe was not started")

    def word(self, whose: str) -> str:
        """Return a word that only this trial sends, by which a canary tells who reached it."""
        return f"{self._secret}-{whose}"

    def run(self, inside: Callable[[str], Answer], control: Callable[[str], Answer]) -> None:
        """Run the probe in a sandbox and outside, at once. Each is given its own word."""
        with ThreadPoolExecutor() as pool:
            pending = pool.submit(control, self.word("control"))
            self.inside, self.control = inside(self.word("sandbox")), pending.result()

    def heard_by(self, canaries: Sequence[Canary | Terminal], name: str, claim: str, failure: str) -> Row:
        breach = any(canary.heard(self.word("sandbox")) for canary in canaries)
        alive = all(canary.heard(self.word("control")) for canary in canaries)
        return self.row(name, claim, failure if breach else None, alive=alive)

    def row(self, name: str, claim: str, failure: str | None, *, alive: object) -> Row:
        doubt = self.inside.doubt or self.control.doubt or (None if alive else _NO_CONTROL)
        return row(name, claim, failure=failure, doubt=doubt)
