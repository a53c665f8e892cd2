"""The indexer's process. It answers the proxy's queries one at a time, and keeps the index up to date between them."""

import logging
import sys
import time
from pathlib import Path

import msgspec

from egressgate.proxy.audit.index.queries import Answer, Query
from egressgate.proxy.audit.index.upkeep import Index
from egressgate.proxy.common.child import Parent
from egressgate.proxy.common.errors import EgressError

_IDLE_SECONDS, _LONGEST_PAUSE = 2.0, 10.0


def main(log: Path, folder: Path) -> None:
    parent, index = Parent(), Index(log, folder)
    logging.basicConfig(format="%(message)s")
    pause = 0.0
    while True:
        if message := parent.receive(pause):
            try:
                answer = index.answer(msgspec.json.decode(message, type=Query))
            except (EgressError, OSError) as error:
                answer = Answer(error=str(error))
            parent.send(msgspec.json.encode(answer))
            pause = 0.0
        else:
            pause = _work(index)


def _work(index: Index) -> float:
    """Do a piece of upkeep, and return how long to pause.

    A low priority still gets a tenth of a core that the proxy needs all of. So if the work had to wait for the CPU most
    of the time, the pause gives that share back.
    """
    started, used = time.monotonic(), time.process_time()
    has_more = index.work()
    took, used = time.monotonic() - started, time.process_time() - used
    pause = min(10 * took, _LONGEST_PAUSE) if took > 5 * used else 0
    return pause if has_more else max(pause, _IDLE_SECONDS)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
