"""Spending little on the garbage collector under load, and giving memory back to the system in a lull."""

import ctypes
import gc
import time

_BUSY = 0.1
"""Seconds of CPU in one second."""


class Heap:
    def __init__(self) -> None:
        gc.freeze()  # What is loaded by now stays for good, and need never be scanned again.
        gc.set_threshold(20_000)
        self._trim = getattr(ctypes.CDLL(None), "malloc_trim", None)  # glibc keeps what was freed, unless it is asked.
        self._cpu = time.process_time()
        self._was_busy = False

    def tick(self) -> None:
        """Call once a second."""
        is_busy = time.process_time() - self._cpu > _BUSY
        if self._was_busy and not is_busy:
            gc.collect()
            if self._trim:
                self._trim(0)
        self._cpu, self._was_busy = time.process_time(), is_busy
