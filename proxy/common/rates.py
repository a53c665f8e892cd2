"""Limiting how often each of many clients may do something, in bounded memory."""

import time
from collections import OrderedDict
from collections.abc import Hashable

_MOST_REMEMBERED = 10_000


class RateLimit:
    """Each key may have `burst` turns at once, and earns one back every `seconds`."""

    def __init__(self, burst: int, seconds: float) -> None:
        self.seconds = seconds
        self._burst = burst
        self._free_at: OrderedDict[Hashable, float] = OrderedDict()

    def allows(self, key: Hashable) -> bool:
        now = time.monotonic()
        free_at = max(self._free_at.pop(key, now), now)
        is_allowed = free_at - now <= (self._burst - 1) * self.seconds
        self._free_at[key] = free_at + self.seconds * is_allowed
        if len(self._free_at) > _MOST_REMEMBERED:
            self._free_at.popitem(last=False)
        return is_allowed
