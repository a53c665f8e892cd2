"""A target takes any bytes, and raises only if a parser broke one of its promises."""

from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

FINDINGS = Path(__file__).parent / "findings"
_WHITE_SPACE = (b" ", b"\t", b"\n", b"\r\n", b"\n  ", b": ", b"\f")


@dataclass
class Target:
    check: Callable[[bytes], object]
    """Returns something true if the parser took the input, so that a test can tell that seeds go deep."""
    seeds: list[bytes]
    words: list[bytes]
    """Words for the fuzzer's dictionary, since it cannot see into regular expressions or C."""

    @property
    def name(self):
        return self.check.__name__

    @property
    def findings(self):
        return sorted((FINDINGS / self.name).glob("*"))


TARGETS: dict[str, Target] = {}


def target(*seeds, words=""):
    """`words` has spaces between its words."""
    dictionary = [*filter(None, _as_bytes(words).split(b" ")), *_WHITE_SPACE]

    def register(check):
        TARGETS[check.__name__] = Target(check, list(map(_as_bytes, seeds)), dictionary)
        return check

    return register


def taken(parse, *arguments, refusal, **options):
    """Return the result of `parse`, or None if it raises the one error that it may."""
    try:
        return parse(*arguments, **options)
    except refusal:
        return None


@contextmanager
def on_disk(data, name="input"):
    with TemporaryDirectory() as folder:
        path = Path(folder, name)
        path.write_bytes(data)
        yield path


def _as_bytes(text):
    return text.encode() if isinstance(text, str) else text
