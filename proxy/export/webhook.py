"""Delivering messages to a webhook, signed as Standard Webhooks says. A slow or broken receiver delays no traffic.

Each topic has a queue and a thread of its own, so that no number of messages on one topic holds up another.
"""

import base64
import hmac
import logging
import secrets
import time
from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from pathlib import Path

from egressgate.proxy.common.errors import SetupError
from egressgate.proxy.common.rates import backoff
from egressgate.proxy.common.workers import Busy, Workers
from egressgate.proxy.export.topics import Topic
from egressgate.proxy.net.client import CallFailed, HttpClient, HttpRoute

logger = logging.getLogger(__name__)

_BACKLOG = 1000
_RETRIES = 7
_KEY_PREFIX = "whsec_"
_KEY_SIZES = range(24, 65)


class Webhook:
    def __init__(
        self, route: HttpRoute, topics: Iterable[Topic], keys: Sequence[bytes], on_drop: Callable[[], None]
    ) -> None:
        self.topics = frozenset(topics)
        self._client = HttpClient(route, connections=len(self.topics))
        self._keys = keys
        self._on_drop = on_drop
        self._queues = {topic: Workers(f"the webhook's {topic} messages", backlog=_BACKLOG) for topic in self.topics}

    def send(self, topic: Topic, body: bytes) -> None:
        try:
            self._queues[topic].submit(self._deliver, f"msg_{secrets.token_hex(16)}", body)
        except Busy:
            self._on_drop()

    def close(self, deadline: float) -> None:
        """Wait until this time on the monotonic clock. What is not delivered by then counts as dropped."""
        while self._undelivered and time.monotonic() < deadline:
            time.sleep(0.01)
        for _ in range(self._undelivered):
            self._on_drop()

    @property
    def _undelivered(self) -> int:
        return sum(queue.unfinished for queue in self._queues.values())

    def _deliver(self, id: str, body: bytes) -> None:
        for pause in (*islice(backoff(), _RETRIES), None):
            retry_after = 0.0
            try:
                if (answer := self._client.request("POST", body, self._headers(id, body))).ok:
                    return
                logger.warning("The webhook answered %d.", answer.status)
                if answer.status < 500 and answer.status not in (408, 429):
                    break
                retry_after = answer.retry_after
            except CallFailed as failure:
                logger.warning("The webhook %s.", failure)
            if pause:
                time.sleep(max(pause, retry_after))
        self._on_drop()

    def _headers(self, id: str, body: bytes) -> dict[str, str]:
        """Each try has the message's id and its own time, since a receiver refuses an old time as a replay."""
        now = str(int(time.time()))
        digests = (hmac.digest(key, f"{id}.{now}.".encode() + body, "sha256") for key in self._keys)
        return {
            "Content-Type": "application/json",
            "webhook-id": id,
            "webhook-timestamp": now,
            "webhook-signature": " ".join(f"v1,{base64.b64encode(digest).decode()}" for digest in digests),
        }


def new_key() -> bytes:
    """Return the text of a file that holds a new key."""
    return _KEY_PREFIX.encode() + base64.b64encode(secrets.token_bytes(32)) + b"\n"


def read_keys(path: Path) -> list[bytes]:
    """Read a key from each line. With two, a receiver can move from one to the other and miss no message."""
    fix = f'Make one with: (umask 077; echo "{_KEY_PREFIX}$(openssl rand -base64 32)" > {path})'
    try:
        words = path.read_text("utf-8-sig").split()
        keys = [base64.b64decode(word.removeprefix(_KEY_PREFIX), validate=True) for word in words]
    except OSError as error:
        raise SetupError(f"Cannot read the webhook's key {path}: {error.strerror}. {fix}") from None
    except UnicodeDecodeError:
        raise SetupError(f"The webhook's key {path} is not UTF-8 text. {fix}") from None
    except ValueError:
        keys = []
    if not keys or any(len(key) not in _KEY_SIZES for key in keys):
        raise SetupError(f"Each line of {path} must be {_KEY_PREFIX} and then 24 to 64 bytes in base64. {fix}")
    return keys
