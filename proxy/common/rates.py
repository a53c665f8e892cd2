"""How often something may happen: a rate limit for many clients in bounded memory, and a back-off."""

import random
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator

_MOST_REMEMBERED = 10_000


class RateLimit:
    """Each key may have `burst` turns at once, and earns one back every `seconds`."""

    def __init__(self, burst: int, seconds: float, clock: Callable[[], float] = time.monotonic) -> None:
        self.seconds = seconds
        self._burst, self._clock = burst, clock
        self._free_at: OrderedDict[Hashable, float] = OrderedDict()

    def allows(self, key: Hashable = None) -> bool:
        now = self._clock()
        free_at = max(self._free_at.pop(key, now), now)
        is_allowed = free_at - now <= (self._burst - 1) * self.seconds
        self._free_at[key] = free_at + self.seconds * is_allowed
        if len(self._free_at) > _MOST_REMEMBERED:
            self._free_at.popitem(last=False)
        return is_allowed


def backoff(first: float = 1, longest: float = 30) -> Iterator[float]:
    """Yield the seconds to wait before each further try. They double up to a bound, and vary so that replicas part."""
    while True:
        yield first * random.uniform(0.75, 1)
        first = min(2 * first, longest)
