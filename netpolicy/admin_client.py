"""The client of the proxy's admin API, which is the only way that this package reaches a running proxy."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

import msgspec

from egressgate.proxy.common.errors import SetupError
from egressgate.proxy.common.local_http import call_directly
from egressgate.proxy.common.state import read_token
from egressgate.proxy.common.version import __version__
from egressgate.proxy.net.endpoints import Endpoint


class Conflict(SetupError):
    """The proxy answered 409: the request conflicts with something that exists."""


class Unsupported(SetupError):
    """The proxy answered 422: it cannot do this as it is configured."""


class NoAnswer(SetupError):
    """The proxy could not be reached, or its answer could not be read."""


class NotListening(NoAnswer):
    """The connection was refused, so no proxy is running there."""


class AdminClient:
    def __init__(self, endpoint: Endpoint, token_file: Path, timeout: float = 10) -> None:
        self.endpoint = endpoint
        self.token_file = token_file
        self._timeout = timeout

    def require_current_version(self) -> None:
        """Raise if the proxy is of an earlier release than this program, since it may lack what a sandbox relies on.

        Other calls do not check this, so that a halt or a revocation reaches any proxy.
        """
        if _release(str(self.get("whoami").get("version"))) < _release(__version__):
            raise SetupError(
                f"The proxy at {self.endpoint} is older than this egressgate, which is {__version__}. "
                "Run `egressgate up`, or start `serve` again."
            )

    def get(self, route: str, **query: str | int | Sequence[str]) -> Any:
        return self.call("GET", f"{route}?{urlencode(query, doseq=True)}")

    def call(self, method: str, route: str, body: object = None) -> Any:
        place, data = str(self.endpoint), None if body is None else msgspec.json.encode(body)
        try:
            if not os.access(
                self.token_file, os.R_OK
            ):  # That no proxy runs is the likelier cause, and the one to name.
                call_directly(place, "GET", "/healthz", timeout=self._timeout)
            headers = {"Authorization": f"Bearer {read_token(self.token_file)}", "Content-Type": "application/json"}
            status, text = call_directly(place, method, f"/api/v1/{route}", data, headers, timeout=self._timeout)
            answer = msgspec.json.decode(text)
        except (OSError, ValueError) as error:
            raise (NotListening if isinstance(error, ConnectionRefusedError) else NoAnswer)(
                f"No proxy answers at {self.endpoint} ({getattr(error, 'strerror', None) or error}). "
                "Start one with `egressgate up` or `serve`, or say where it is with --admin."
            ) from None
        if status == 401:
            raise SetupError(
                f"The proxy at {self.endpoint} does not accept the token in {self.token_file}. "
                "Run this in the folder where that proxy was started, or give --admin-token-file."
            )
        if status >= 400:
            raise {409: Conflict, 422: Unsupported}.get(status, SetupError)(
                str(answer.get("error", f"The proxy answered {status}."))
            )
        return answer


def _release(version: str) -> list[int]:
    """Return a version's major and minor numbers."""
    return [int(number) for number in re.findall(r"\d+", version)[:2]]
