"""The error for more data than may leave a sandbox."""

from egressgate.proxy.common.errors import EgressError
from egressgate.proxy.common.text import escape_controls
from egressgate.proxy.common.units import format_size


class TooLarge(EgressError):
    """A file or folder in a sandbox is over the limit for reading or copying it. Nothing of it was kept."""

    def __init__(self, path: str, limit: int) -> None:
        super().__init__(path, limit)
        self.path, self.limit = path, limit

    def __str__(self) -> str:
        return f"{escape_controls(self.path)} is larger than the limit of {format_size(self.limit)}. Raise the limit."
