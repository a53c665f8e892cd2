"""Making a taint follow what an agent keeps: its lasting home, and the folders that receive its changes.

When a tainted sandbox ends, it leaves a *mark* on those folders, and a sandbox that is given one starts tainted. Marks
are in the user's state folder, so they hold under every proxy. While a sandbox runs it has a *claim* there instead,
which outlives a crash. The proxy knows the folders of running sandboxes too, and passes a new taint among them at once.
"""

import fcntl
import os
import secrets
import shutil
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import batched
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from egressgate.netpolicy.admin_client import AdminClient
from egressgate.netpolicy.sandbox.workspace import storage
from egressgate.proxy.common.errors import SetupError, trying_to
from egressgate.proxy.common.paths import overlap
from egressgate.proxy.common.state import is_locked, write_public
from egressgate.proxy.common.text import escape_controls
from egressgate.proxy.common.trust import users_state_folder
from egressgate.proxy.net.endpoints import parse_endpoint
from egressgate.proxy.policy.taints import Taint

_ASKED_AT_ONCE = 100


class Mark(Struct, frozen=True):
    place: str
    agent: str
    taint: Taint
    waits_for: str | None = None
    """The sandbox whose changes wait to be applied. Until they are, the folder has received nothing."""


class Claim(Struct, kw_only=True):
    """A running sandbox's folders, and where to ask about its taints."""

    id: str
    agent: str
    reads: list[str]
    writes: list[str]
    proxy: tuple[str, str] | None = None
    """Its admin address and token file. A sandbox with no network has none."""
    taints: list[Taint] = []
    possible: list[Taint] = []
    """The taints that its rules could give it. If its proxy cannot be asked, it is taken to have them."""

    @property
    def admin(self) -> AdminClient | None:
        return AdminClient(parse_endpoint(self.proxy[0]), Path(self.proxy[1])) if self.proxy else None

    @property
    def is_running(self) -> bool:
        return is_locked(_folder() / self.id)

    def shares_proxy_with(self, admin: AdminClient | None) -> bool:
        """Go by the token file, since a proxy that ends with its sandboxes has another port each time."""
        return bool(self.proxy and admin and self.proxy[1] == str(admin.token_file.absolute()))


def place_of(folder: str | Path) -> str:
    """Return a folder's path in the form that claims and marks have. Any name becomes text."""
    return os.fsencode(os.path.realpath(folder)).decode(errors="backslashreplace").removesuffix("/") + "/"


class Custody:
    """What one sandbox inherits, and what it leaves."""

    def __init__(self, claim: Claim | None = None, declared: Sequence[str] = ()) -> None:
        self._claim, self.declared = claim or Claim(id="", agent="", reads=[], writes=[]), declared
        self._inherited: set[tuple[str, str]] = set()
        """The place and the taint's key of each mark that it found."""
        self._is_known = False
        self.notes: list[str] = []
        """Sentences for the user."""

    @contextmanager
    def kept(self, leave: Callable[[], dict[str, bool]]) -> Iterator[None]:
        """Hold the claim until the block ends, after the sandbox has. Then turn it into marks.

        `leave` is called if the sandbox was tainted. It returns the places that have its changes, each with whether
        they have been received there.
        """
        claim = self._claim
        if not claim.reads:
            yield
            return
        with _explained(), ExitStack() as stack:
            (lock := _folder() / claim.id).mkdir()
            _match_owner(lock)
            stack.callback(os.close, descriptor := os.open(lock, os.O_RDONLY))
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            _save(claim)
            unlock = stack.pop_all()
        with unlock:
            try:
                yield
            finally:
                with _explained():
                    self._settle(leave)

    def folders_for_the_proxy(self) -> dict[str, list[str]]:
        """Only this user knows the prefix, so nobody else's token can pose as sharing these folders."""
        claim = self._claim
        with _explained():
            prefix = _machine_name() if claim.reads else ""
        return {"reads": [prefix + each for each in claim.reads], "writes": [prefix + each for each in claim.writes]}

    @contextmanager
    def under(self, admin: AdminClient, possible: list[Taint]) -> Iterator[None]:
        """Call once the sandbox has its token, and before it runs anything. The block ends after the sandbox has."""
        claim = self._claim
        claim.proxy, claim.possible = (str(admin.endpoint), str(admin.token_file.absolute())), possible
        self.inherit()
        try:
            yield
        finally:
            with suppress(SetupError):
                claim.taints = _held(admin, [claim.agent])[claim.agent] if claim.writes else []
                self._is_known = True

    def inherit(self) -> None:
        """Take on the taints of the folders and of the sandboxes that write them, and pass ours to those that read."""
        claim, admin = self._claim, self._claim.admin
        if not claim.reads:
            return
        with _explained():
            claim.taints += (Taint(name) for name in self.declared)
            _save(claim)  # Of two sandboxes that start at once, at least one then sees the other.
            settle_abandoned(admin, claim.reads)
            others = [each for each in _claims() if each.id != claim.id]  # A claim goes only once its marks are there.
            marks = [each for each in load_marks() if not each.waits_for and overlap([each.place], claim.reads)]
            self._inherited |= {(each.place, each.taint.key) for each in marks}
            writers = [each for each in others if overlap(each.writes, claim.reads)]
            found = [*marks, *_marks_of(writers)]
            claim.taints = [*_once_each([*claim.taints, *map(_passed_on, found)])]
            if admin:
                claim.taints = _give(admin, claim.agent, claim.taints)
            _save(claim)
        readers = [each for each in others if each.proxy and overlap(claim.writes, each.reads) and each.is_running]
        for other in (*readers, *(writers if admin else ())):
            is_unfollowed = (other in readers and claim.possible) or (other in writers and other.possible)
            if is_unfollowed and other.proxy and not other.shares_proxy_with(admin):
                raise SetupError(
                    f"The running agent {other.agent} shares a folder with this sandbox, but uses another proxy, so a "
                    "taint could not follow their files. Give both the same --state-dir, or wait until it has ended."
                )
        _taint_readers(readers, [Mark("", claim.agent, each) for each in claim.taints])
        for mark in {each.taint.name: each for each in found if overlap([each.place], claim.reads)}.values():
            self.notes.append(
                f"This sandbox has the taint `{mark.taint.name}`, because it is given {escape_controls(mark.place)}, "
                f"which a tainted agent could write. To clear that, run `egressgate taint clear --agent {mark.agent}`."
            )

    def _settle(self, leave: Callable[[], dict[str, bool]]) -> None:
        claim = self._claim
        if not claim.proxy and claim.writes:  # With no network, it may have copied what another wrote meanwhile.
            with suppress(SetupError):
                self.inherit()
        taints = claim.taints if self._is_known else [*claim.taints, *claim.possible]
        places = leave() if taints else {}
        marks = [
            Mark(place, claim.agent, taint, None if is_received else claim.id)
            for place, is_received in places.items()
            for taint in _once_each(taints)
            if (place, taint.key) not in self._inherited or not taint.inherited_from
        ]
        _replace_claim(claim, marks)


def load_marks() -> list[Mark]:
    path = users_state_folder() / "taints/marks"
    try:
        return msgspec.json.decode(path.read_bytes(), type=list[Mark])
    except (FileNotFoundError, NotADirectoryError):
        return []
    except (OSError, msgspec.DecodeError) as error:
        why = getattr(error, "strerror", error)
        raise SetupError(f"Cannot read the tainted folders in {path}: {why}. To clear them, delete it.") from None


def clear_marks(marks: Sequence[Mark]) -> None:
    if marks:
        with _explained():
            places = {mark.place for mark in marks}
            for folder in storage.copied_folders():
                if place_of(folder) in places:
                    storage.retire_copies(folder)  # Nobody has looked at what is hidden there.
            _change_marks(lambda every: [each for each in every if each not in marks])


def receive(sandbox_id: str, folder: str) -> None:
    """Mark a folder, and taint the sandboxes that have it now, before a sandbox's waiting changes are applied to it."""
    place = place_of(folder)
    with _explained():
        settle_abandoned(None, [place])
        claims = _claims()
        marks = [each for each in load_marks() if (each.waits_for, each.place) == (sandbox_id, place)]
        marks += (each for each in _marks_of([each for each in claims if each.id == sandbox_id]) if each.place == place)
        if marks:
            _change_marks(lambda every: [*every, *(replace(each, waits_for=None) for each in marks)])
            _taint_readers([each for each in _claims() if each.proxy and overlap([place], each.reads)], marks)


def settle_abandoned(admin: AdminClient | None, places: Sequence[str] = ()) -> None:
    """Turn into marks the claims of sandboxes whose owners died: those of this proxy, and those on these places."""
    for claim in _claims():
        is_ours = claim.shares_proxy_with(admin)
        is_due = is_ours or overlap(claim.writes, places) or not claim.writes
        if is_due and not claim.is_running:
            held = _held(admin, [claim.agent])[claim.agent] if admin and is_ours else [*claim.taints, *claim.possible]
            _replace_claim(claim, [Mark(place, claim.agent, taint) for place in claim.writes for taint in held])


# Asking the proxies.


def _held(admin: AdminClient, agents: Sequence[str]) -> defaultdict[str, list[Taint]]:
    held = defaultdict(list)
    for some in batched(dict.fromkeys(agents), _ASKED_AT_ONCE):
        for entry in admin.get("taints", agent=some)["taints"]:
            held[entry["agent"]].append(_taint_in(entry))
    return held


def _give(admin: AdminClient, agent: str, taints: Sequence[Taint]) -> list[Taint]:
    """Return all that the agent has then."""
    if not taints:
        return _held(admin, [agent])[agent]
    return [*map(_taint_in, admin.call("POST", "taints", {"agent": agent, "taints": taints})["taints"])]


def _taint_in(entry: dict[str, object]) -> Taint:
    return msgspec.convert(entry | {"since": time.time()}, Taint)


def _marks_of(claims: Sequence[Claim]) -> Iterator[Mark]:
    """Yield the marks that each running sandbox would leave if it ended now."""
    by_proxy = defaultdict(list)
    for claim in claims:
        by_proxy[claim.proxy].append(claim)
    for group in by_proxy.values():
        held = None
        with suppress(SetupError):
            held = _held(admin, [each.agent for each in group]) if (admin := group[0].admin) else None
        for claim in group:
            taints = [*claim.taints, *claim.possible] if held is None else held[claim.agent]
            yield from (Mark(place, claim.agent, taint) for place in claim.writes for taint in taints)


def _taint_readers(readers: Iterable[Claim], marks: Sequence[Mark]) -> None:
    for reader in readers if marks else ():
        # The address of a proxy that has ended may be another program's, which must not be sent the token.
        if (admin := reader.admin) and reader.is_running:
            try:
                _give(admin, reader.agent, [*_once_each(map(_passed_on, marks))])
            except SetupError as error:
                if reader.is_running:
                    raise SetupError(f"Cannot taint {reader.agent}, which has this folder too. {error}") from None


def _passed_on(mark: Mark) -> Taint:
    return replace(mark.taint, inherited_from=mark.agent)


def _once_each(taints: Iterable[Taint]) -> Iterable[Taint]:
    first: dict[str, Taint] = {}
    for taint in taints:
        first.setdefault(taint.key, taint)
    return first.values()


# The files.


def _folder() -> Path:
    folder = users_state_folder() / "taints"
    for missing in reversed([each for each in (folder, *folder.parents) if not each.exists()]):
        missing.mkdir(0o700, exist_ok=True)
        _match_owner(missing)
    return folder


def _match_owner(path: Path) -> None:
    """Under `sudo -E`, root keeps the same marks as the user, who must still be able to use them."""
    if os.geteuid() == 0:
        with suppress(FileNotFoundError):
            around = path.parent.stat()
            os.chown(path, around.st_uid, around.st_gid, follow_symlinks=False)


def _machine_name() -> str:
    path = _folder() / "machine"
    if not path.exists():
        with _locked():
            if not path.exists():
                write_public(path, secrets.token_hex(16).encode(), 0o600)
                _match_owner(path)
    return path.read_text()


def _save(claim: Claim) -> None:
    """Only a claim that can lead to a mark has to survive a loss of power, and to sync takes milliseconds."""
    path, data = _folder() / claim.id / "claim", msgspec.json.encode(claim)
    write_public(path, data, 0o600) if claim.taints or claim.possible else storage.write_whole(path, data)
    _match_owner(path)


def _claims() -> list[Claim]:
    claims = []
    for path in _folder().glob("*/claim"):
        with suppress(FileNotFoundError, msgspec.DecodeError):  # It has just ended, or had nothing to lose.
            claims.append(msgspec.json.decode(path.read_bytes(), type=Claim))
    return claims


def _replace_claim(claim: Claim, marks: Sequence[Mark]) -> None:
    if marks:
        _change_marks(lambda every: [*every, *marks])
    shutil.rmtree(_folder() / claim.id, ignore_errors=True)


def _change_marks(change: Callable[[list[Mark]], list[Mark]]) -> None:
    with _locked():
        first: dict[object, Mark] = {}
        for mark in change(load_marks()):
            first.setdefault((mark.place, mark.agent, mark.taint.key, mark.waits_for), mark)
        write_public(_folder() / "marks", msgspec.json.encode([*first.values()]), 0o600)
        _match_owner(_folder() / "marks")


@contextmanager
def _locked() -> Iterator[None]:
    with (_folder() / "lock").open("w") as lock:
        _match_owner(_folder() / "lock")
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


@contextmanager
def _explained() -> Iterator[None]:
    with trying_to(
        f"keep track of tainted folders in {users_state_folder()}", "Set XDG_STATE_HOME to a folder of yours."
    ):
        yield
