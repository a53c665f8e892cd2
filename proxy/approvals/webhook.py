"""Announcing new approvals to the operator's webhook. A slow or broken one delays and changes nothing."""

import json
import logging
import re
import time
from collections.abc import Callable
from contextlib import closing
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from urllib.parse import urlsplit

from egressgate.proxy.audit.chain import Record
from egressgate.proxy.common.workers import Busy, Workers
from egressgate.proxy.policy.destination import join_authority

logger = logging.getLogger(__name__)

_BACKLOG = 1000
_TIMEOUT = 10
_PAUSES = (0, 1, 4)
"""Seconds before each try."""


class Webhook:
    def __init__(self, url: str, on_drop: Callable[[], None]) -> None:
        self._url = urlsplit(url)
        self._on_drop = on_drop
        self._thread = Workers("the webhook", backlog=_BACKLOG)

    def announce(self, approval: Record) -> None:
        """`text` is what chat services show. They read markup and mentions, so it holds only harmless characters."""
        what = " ".join(filter(None, (approval.get("method"), join_authority(approval["host"], approval["port"]))))
        agent, what = (re.sub(r"[^\w .:\[\]-]", "?", text, flags=re.ASCII) for text in (approval["agent"], what))
        text = f"`{agent}` asks for `{what}`. To allow it: `egressgate approvals approve {approval['id']}`"
        try:
            self._thread.submit(self._deliver, json.dumps({"text": text, "approval": approval}).encode())
        except Busy:
            self._on_drop()

    def close(self) -> None:
        """Count what still waits as dropped, since the process is about to end."""
        for _ in range(self._thread.unfinished):
            self._on_drop()

    def _deliver(self, body: bytes) -> None:
        for pause in _PAUSES:
            time.sleep(pause)
            try:
                if (status := self._post(body)) < 300:
                    return
                logger.warning("The approval webhook answered %d.", status)
                if status < 500 and status not in (408, 429):
                    break
            except (OSError, HTTPException, ValueError) as error:  # Its text may hold the URL, which is a secret.
                logger.warning("The approval webhook failed: %s.", type(error).__name__)
        self._on_drop()

    def _post(self, body: bytes) -> int:
        url = self._url
        kind = HTTPSConnection if url.scheme == "https" else HTTPConnection
        with closing(kind(url.netloc, timeout=_TIMEOUT)) as connection:
            target = (url.path or "/") + (f"?{url.query}" if url.query else "")
            connection.request("POST", target, body, {"Content-Type": "application/json"})
            return connection.getresponse().status
