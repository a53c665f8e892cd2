"""How long the soak runs: briefly, unless SOAK=long."""

import os
import time

LONG = os.environ.get("SOAK") == "long"
_SECONDS = 9
_MOST_ROUNDS = 500


def rounds():
    """One round of a fault, or in the long form as many as start within some seconds."""
    deadline = time.monotonic() + _SECONDS
    for number in range(_MOST_ROUNDS if LONG else 1):
        yield number
        if time.monotonic() > deadline:
            return
