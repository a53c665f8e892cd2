"""Announcing new approvals to the operator's webhook. A slow or broken one delays and changes nothing."""

import json
import logging
import queue
import re
import threading
from contextlib import suppress
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from urllib.parse import urlsplit

from proxy.audit.chain import Record
from proxy.policy.destination import join_authority

logger = logging.getLogger(__name__)

_BACKLOG = 100
_TIMEOUT = 10


class Webhook:
    def __init__(self, url: str) -> None:
        self._url = urlsplit(url)
        self._bodies: queue.Queue[bytes] = queue.Queue(_BACKLOG)
        threading.Thread(target=self._deliver, name="webhook", daemon=True).start()

    def announce(self, approval: Record) -> None:
        """`text` is what chat services show. They read markup and mentions, so it holds only harmless characters."""
        what = " ".join(filter(None, (approval.get("method"), join_authority(approval["host"], approval["port"]))))
        agent, what = (re.sub(r"[^\w .:\[\]-]", "?", text, flags=re.ASCII) for text in (approval["agent"], what))
        text = f"`{agent}` asks for `{what}`. To allow it: `egressgate approvals approve {approval['id']}`"
        with suppress(queue.Full):
            self._bodies.put_nowait(json.dumps({"text": text, "approval": approval}).encode())

    def _deliver(self) -> None:
        url = self._url
        while body := self._bodies.get():
            connection = (HTTPSConnection if url.scheme == "https" else HTTPConnection)(url.netloc, timeout=_TIMEOUT)
            try:
                target = (url.path or "/") + (f"?{url.query}" if url.query else "")
                connection.request("POST", target, body, {"Content-Type": "application/json"})
                if (status := connection.getresponse().status) >= 300:
                    logger.warning("The approval webhook answered %d.", status)
            except (OSError, HTTPException, ValueError) as error:  # Its text may hold the URL, which is a secret.
                logger.warning("The approval webhook failed: %s.", type(error).__name__)
            finally:
                connection.close()
