"""The exceptions, split by who must act."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager

from egressgate.proxy.common.text import escape_controls

SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOLCK)
"""These errors mean that the machine is short of something, so a later try may succeed."""


class EgressError(Exception):
    """The base of every error that egressgate raises on purpose. Its text names the fix."""


class SetupError(EgressError):
    """The operator must fix a flag, a file or the machine."""


def escaped_error(message: str) -> SetupError:
    """Return an error whose message has names in it that a sandbox or a stranger may have chosen."""
    return SetupError(escape_controls(message))


@contextmanager
def trying_to(action: str, fix: str = "") -> Iterator[None]:
    """Raise an `OSError` from the block as a `SetupError` that says "Cannot ACTION", why not, and the fix."""
    try:
        yield
    except OSError as error:
        raise SetupError(f"Cannot {action}: {error.strerror}. {fix}".rstrip()) from None
