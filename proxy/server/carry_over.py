"""Merging a backup's store with what has happened since, so that a restore opens nothing that was closed."""

import time
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

import msgspec
from msgspec.structs import replace

from egressgate.proxy.access.store.halts import KINDS as HALT_KINDS
from egressgate.proxy.access.store.halts import Halt
from egressgate.proxy.access.store.sqlite import Contents
from egressgate.proxy.access.store.store import BARRED_FOR, Admin, Bar
from egressgate.proxy.access.store.taints import KIND as TAINTS
from egressgate.proxy.access.store.tokens import Token
from egressgate.proxy.access.store.writer import EntryId, Rows
from egressgate.proxy.audit.chain import Record, parse_record, to_milliseconds
from egressgate.proxy.audit.files import open_all, read_lines, size_of
from egressgate.proxy.policy.restrictions import Halted
from egressgate.proxy.policy.taints import Taint

type Closing = Halt | Bar | Taint

_CAUSE_OF_A_TAINT = ("read", "rule", "inherited_from")


class Closings:
    """What an audit log says was closed, and not opened again."""

    def __init__(self, log: Path) -> None:
        self.revoked: set[str] = set()
        """The ids of tokens."""
        self.admins_added: dict[str, str] = {}
        self.admins_removed: dict[str, str] = {}
        """When each name was last added, and last removed."""
        self.in_force: dict[EntryId, Closing] = {}
        self._lifted: dict[EntryId, Closing] = {}
        for record in _actions_in(log):
            try:
                self._read(record)
            except (KeyError, TypeError):  # The record is damaged, which `audit verify` reports.
                continue

    def _read(self, record: Record) -> None:
        action, moment = record["action"], to_milliseconds(record["time"]) / 1000
        if record["event"] == "halt":
            halted = Halted(record["agent"], record.get("host"))
            halt = Halt(record["actor"], moment) if action == "halted" else None
            self._follow((HALT_KINDS[bool(halted.host)], halted.key), action, halt)
        elif record["event"] == "taint" and "folder" not in record:
            taint = Taint(record["taint"], record.get("taint_team"), moment, *map(record.get, _CAUSE_OF_A_TAINT))
            self._follow((TAINTS, f"{record['agent']} {taint.key}"), action, taint if action == "tainted" else None)
        elif action == "revoked":
            self.revoked.add(record["token"])
            if record.get("issuer"):
                self._follow(("bar", record["agent"]), action, Bar(moment + BARRED_FOR))
        elif action in ("admin_added", "admin_removed"):
            (self.admins_added if action == "admin_added" else self.admins_removed)[record["name"]] = record["time"]
        elif action in ("released", "undone") and "token" not in record:
            self._follow(("bar", record["agent"]), action, None)

    def _follow(self, name: EntryId, action: str, closing: Closing | None) -> None:
        if closing:
            self.in_force[name] = closing
        elif action == "undone" and name in self._lifted:
            self.in_force.setdefault(name, self._lifted.pop(name))
        elif action != "undone" and name in self.in_force:
            self._lifted[name] = self.in_force.pop(name)


def _actions_in(log: Path) -> Iterable[Record]:
    if size_of(log):
        with open_all(log) as files:
            lines = (line for file in files for line in read_lines(file) if b'"action"' in line)
            records = filter(None, map(parse_record, lines))
            yield from (record for record in records if record["event"] in ("token", "halt", "taint"))


class CarryOver:
    """The store that a restore leaves: a backup's entries, with whatever has closed access since.

    The store that is replaced says what that is. So does its audit log, which is all there is if that store is damaged.
    When in doubt, access stays closed.
    """

    def __init__(self, backup: Contents, later: Contents | None, backup_log: Closings, later_log: Closings) -> None:
        """`later` is the store that is replaced, if it can be read."""
        self.rows = dict(backup.rows)
        self.counts: Counter[str] = Counter()
        """What was carried over, by the noun for it."""
        self.halts_back: list[Halted] = []
        """The backup's halts that had been lifted since."""
        self._later: Rows = later.rows if later else {}
        # Only in a later state of the very same store does a missing entry show that it was removed.
        self.is_same_store = later is not None and later.lineage == backup.lineage
        self._backup_log, self._log = backup_log, later_log
        for name, text in backup.rows.items():
            self._check(name, text)
        for name, text in self._later.items():
            self._add(name, text)
        for name, closing in later_log.in_force.items():
            if name not in self.rows:
                self._add(name, _encode(closing))

    def _check(self, name: EntryId, text: str | None) -> None:
        """Close one of the backup's entries if it has been closed since."""
        is_gone = self.is_same_store and name not in self._later
        if name[0] == "token" and (token := _decode(text, Token)) and token.holds(time.time()):
            now = _decode(self._later[name], Token) if name in self._later else token
            if is_gone or not now or now.revoked or token.id in self._log.revoked:
                self._close(name, None if is_gone else _encode(replace(token, revoked=True)), "revoked token")
        elif name[0] == "admin" and (admin := _decode(text, Admin)):
            # A name can be used again, so only a removal after the backup's token was added is of that token.
            added = self._backup_log.admins_added.get(admin.name, "")
            if is_gone or (name not in self._later and self._log.admins_removed.get(admin.name, "") > added):
                self._close(name, None, "removed admin token")
        elif name[0] == "grant" and self._later.get(name) != text:
            self._close(name, None, "ended approval")
        elif name[0] in HALT_KINDS and is_gone:
            self.halts_back.append(Halted.from_key(name[1]))

    def _add(self, name: EntryId, text: str | None) -> None:
        """Take in one later entry, unless it opens access. One that closes it does so even if it is damaged."""
        kind, is_new = name[0], name not in self.rows
        if kind == "token":
            # Without its token, a sandbox that is known by its address would become an anonymous client.
            if is_new and (token := _decode(text, Token)) and (token.address or token.revoked):
                self.rows[name] = _encode(replace(token, revoked=True))
        elif kind in HALT_KINDS:
            self._close(name, _encode(_decode(text, Halt) or Halt("restore", time.time())), "halt" * is_new)
        elif kind == TAINTS:
            team, _, label = name[1].partition(" ")[2].rpartition("/")
            self._close(name, _encode(_decode(text, Taint) or Taint(label, team or None)), "taint" * is_new)
        elif kind == "bar":
            self._close(name, _encode(_decode(text, Bar) or Bar(time.time() + BARRED_FOR)), "barred agent" * is_new)
        elif kind not in ("admin", "grant"):  # Spent budgets, and the addresses at which agents were seen.
            self.rows[name] = text

    def _close(self, name: EntryId, text: str | None, noun: str) -> None:
        self.rows[name] = text
        if noun:
            self.counts[noun] += 1


def _decode[T](text: str | None, shape: type[T]) -> T | None:
    try:
        return msgspec.json.decode(text or "", type=shape)
    except msgspec.DecodeError:
        return None


def _encode(value: object) -> str:
    return msgspec.json.encode(value).decode()
