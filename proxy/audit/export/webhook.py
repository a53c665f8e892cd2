"""Delivering messages to a webhook, signed as Standard Webhooks says. A slow or broken receiver delays no traffic.

Each topic has a queue and a thread of its own, so that no number of messages on one topic holds up another.
"""

import base64
import hmac
import logging
import re
import secrets
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from pathlib import Path

import msgspec

from egressgate.proxy.audit.chain import Record
from egressgate.proxy.audit.export.options import Topic
from egressgate.proxy.common.errors import SetupError
from egressgate.proxy.common.rates import RateLimit, backoff
from egressgate.proxy.common.text import plural
from egressgate.proxy.common.units import format_time
from egressgate.proxy.common.workers import Busy, Workers
from egressgate.proxy.net.client import CallFailed, HttpClient, HttpRoute
from egressgate.proxy.policy.agents import ANONYMOUS
from egressgate.proxy.policy.decision import Reason, Verdict
from egressgate.proxy.policy.destination import join_authority
from egressgate.proxy.telemetry.metrics import aims_at_metadata

logger = logging.getLogger(__name__)

_BACKLOG = 1000
_RETRIES = 7
_KEY_PREFIX = "whsec_"
_KEY_SIZES = range(24, 65)

_FROM_ONE_AGENT = (3, 300)
_FROM_ALL_AGENTS = (20, 15)
"""How many findings of one topic are announced at once, and the seconds in which one more is earned."""

_UNSAFE = re.compile(r"[^\w .:\[\]-]", re.ASCII)
_UNSAFE_FROM_OPERATOR = re.compile(r"[^\w .:\[\]*/@-]|(?<!\w)@", re.ASCII)
_MAX_QUOTED = 300
_HALT_VERBS = {"halted": "halted", "lifted": "lifted the halt of", "undone": "failed to lift the halt of"}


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


class Announcer:
    def __init__(self, webhooks: Sequence[Webhook], instance: str, on_repeat: Callable[[], None]) -> None:
        self._webhooks = webhooks
        self._topics = {topic for webhook in webhooks for topic in webhook.topics}
        self._instance = instance
        self._on_repeat = on_repeat
        self._of_one, self._of_all = RateLimit(*_FROM_ONE_AGENT), RateLimit(*_FROM_ALL_AGENTS)
        self._skipped: Counter[Topic] = Counter()

    def approval(self, entry: Record) -> None:
        what = _quoted(" ".join(filter(None, (entry.get("method"), _destination(entry)))))
        text = f"{_agent(entry)} asks for {what}. To allow it: `egressgate approvals approve {entry['id']}`"
        self._send(Topic.APPROVAL, "requested", text, entry, approval=entry)

    def halt(self, record: Record) -> None:
        agents, host = record.get("agent") or "*", record.get("host")
        whom = "every agent" if agents == "*" else _quoted(agents, _UNSAFE_FROM_OPERATOR) + _team(record)
        what = f"traffic to {_quoted(host, _UNSAFE_FROM_OPERATOR)} from {whom}" if host else whom
        text = f"{_quoted(record['actor'], _UNSAFE_FROM_OPERATOR)} {_HALT_VERBS[record['action']]} {what}."
        self._send(Topic.HALT, record["action"], text, record)

    def refusal(self, record: Record) -> None:
        """Announce a decision or a DNS query, if it shows a secret or an attempt on a cloud metadata service."""
        is_refused = record["verdict"] == Verdict.DENY
        if record["reason"] == Reason.SECRET_DETECTED and self._has_turn(Topic.SECRET, record):
            found = f"a secret ({_quoted(record['secret_kind'])}) in a request to {_quoted(_destination(record))}"
            outcome = "It was refused." if is_refused else "Report mode let it through."
            self._send_finding(Topic.SECRET, "detected", f"{_agent(record)} put {found}. {outcome}", record)
        target = record.get("address") or record["host"]
        if is_refused and aims_at_metadata(target) and self._has_turn(Topic.METADATA, record):
            text = f"{_agent(record)} tried to reach a cloud metadata service at {_quoted(_destination(record))}."
            self._send_finding(Topic.METADATA, "attempted", f"{text} It was refused.", record)

    def _has_turn(self, topic: Topic, record: Record) -> bool:
        """An agent's own limit comes first, so that one agent cannot use up the limit that all share."""
        if topic not in self._topics:
            return False
        agent = record["client"] if record["agent"] == ANONYMOUS else record["agent"]
        if self._of_one.allows((topic, agent)) and self._of_all.allows(topic):
            return True
        self._skipped[topic] += 1
        self._on_repeat()
        return False

    def _send_finding(self, topic: Topic, action: str, text: str, record: Record) -> None:
        if skipped := self._skipped.pop(topic, 0):
            text += f" Since the last such message, {plural(skipped, 'other')} went only to the audit log."
        self._send(topic, action, text, record, skipped=skipped)

    def _send(self, topic: Topic, action: str, text: str, data: Record, **more: object) -> None:
        message = {
            "event": f"{topic}.{action}",  # Not `type`, which Mattermost takes for the type of the post.
            "timestamp": format_time(time.time()),
            "instance": self._instance,
            "data": data,
            **more,
            "text": text,
            # Slack makes a link of a host name in `text`, even between backticks, and may fetch it for a preview.
            # It shows `blocks` in place of `text`, and `verbatim` stops it from finding links and mentions there.
            "blocks": [{"type": "section", "text": {"type": "mrkdwn", "text": text, "verbatim": True}}],
            "unfurl_links": False,
            "unfurl_media": False,
        }
        for webhook in self._webhooks:
            if topic in webhook.topics:
                webhook.send(topic, msgspec.json.encode(message))


def _quoted(text: str, unsafe: re.Pattern[str] = _UNSAFE) -> str:
    """Return `text` as code, with a question mark for each character that could end the code or start markup."""
    return f"`{unsafe.sub('?', text[:_MAX_QUOTED])}`"


def _agent(record: Record) -> str:
    return _quoted(record["agent"]) + _team(record)


def _team(record: Record) -> str:
    return f" of team {_quoted(team)}" if (team := record.get("team")) else ""


def _destination(record: Record) -> str:
    return join_authority(record["host"], record["port"]) if record["port"] else str(record["host"])
