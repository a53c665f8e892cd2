"""Reporting our own bugs without leaking what a client sent, and without flooding the operator."""

import logging
import traceback

logger = logging.getLogger(__name__)

_reported: set[str] = set()


def report_crash(error: BaseException) -> None:
    """Log each place that fails once. The exception's text is left out: it may quote a request."""
    frames = "".join(traceback.format_tb(error.__traceback__))
    if frames not in _reported:
        _reported.add(frames)
        logger.error(
            "Internal error (%s); the traffic was refused. Please report it.\n%s",
            type(error).__name__,
            frames,
        )
