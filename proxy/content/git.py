"""Git over HTTP: which repository a request is for, what a push would change, and how to refuse one."""

import re
import unicodedata
from collections.abc import Callable, Iterator
from enum import Enum, auto
from urllib.parse import unquote

from msgspec import Struct

from egressgate.proxy.content import strict_json
from egressgate.proxy.content.errors import ContentTooLarge, Unreadable
from egressgate.proxy.policy.operations import Operation, OperationKind
from egressgate.proxy.policy.request_rules import Ambiguous, HttpRequest, Readings

MAX_LINES = 20_000
_MAX_PACKET = 65520
_MAX_REF = 1024
_FLUSH = b"0000"


def readings_of(request: HttpRequest) -> Readings:
    """Raise `Unreadable` if the request names a second method, which could make it ask for what was not judged."""
    try:
        readings = request.readings()
    except Ambiguous as error:
        raise Unreadable(str(error)) from None
    if len(readings.methods) > 1:
        raise Unreadable("it overrides its method")
    return readings


def loose_paths(readings: Readings) -> set[str]:
    """Return each reading of the path as a lenient router has it: in lower case, and with no empty segment."""
    return {"/" + "/".join(filter(None, map(str.strip, path))).casefold() for path in readings.paths}


class GitService(Enum):
    READ = auto()
    """Whatever it carries, it changes nothing in the repository."""
    PUSH = auto()
    LFS_BATCH = auto()
    LFS_UPLOAD = auto()


class GitEndpoint(Struct, frozen=True):
    repository: str
    service: GitService


_OBJECT = r"(?:info/lfs|gitlab-lfs)/objects/(?:[0-9a-f]{64}(?:/[\w=-]+){0,2})(?:\?.*)?"
_CHARACTER = r"(?:[\w.~+@!$&'()=-]|%(?:2[01246-9Bb]|3[Dd]|40|[89A-Fa-f][0-9A-Fa-f]))"
"""One of a repository's path. A space, a sign or a letter beyond ASCII may be escaped, but nothing that parts a URL."""
_ROUTES = [
    (method, re.compile(rf"/((?:{_CHARACTER}+/)*{_CHARACTER}+?)(?:\.git)?/{ending}", re.ASCII), service)
    for method, ending, service in (
        ("GET", r"info/refs\?service=git-(?:upload|receive)-pack", GitService.READ),
        ("POST", "git-upload-pack", GitService.READ),
        ("POST", "git-receive-pack", GitService.PUSH),
        ("POST", "info/lfs/objects/batch", GitService.LFS_BATCH),
        ("POST", "info/lfs/locks/verify", GitService.READ),
        ("GET", _OBJECT, GitService.READ),
        ("PUT", _OBJECT, GitService.LFS_UPLOAD),
        ("POST", "info/lfs/verify", GitService.LFS_UPLOAD),
    )
]
_LOOKS_LIKE_GIT = re.compile(r"/(?:git-(?:upload|receive)-(?:pack|archive)|info/refs|info/lfs|gitlab-lfs)(?![\w-])")
_COMMAND = re.compile(rb"([0-9a-f]{40}|[0-9a-f]{64}) ([0-9a-f]{40}|[0-9a-f]{64}) (refs/[^\x00-\x20\x7f~^:?*\[\\]+)")
_BAD_REF = re.compile(r"\.\.|//|/\.|@\{|\.lock(?:/|\Z)|[/.]\Z")
_SHALLOW = re.compile(rb"shallow (?:[0-9a-f]{40}|[0-9a-f]{64})")
_SIZE = re.compile(rb"[0-9a-f]{4}")
_PRINTABLE = re.compile(rb"[ -~]*")
_SIGNATURE_LINE = re.compile(rb"[A-Za-z0-9+/=]*|-----END [A-Z ]+-----|(?:Version|Comment): [ -~]*")


def route_of(request: HttpRequest) -> GitEndpoint | None:
    """Return None for a request that no origin would take for git's."""
    readings = readings_of(request)
    for method, pattern, service in _ROUTES:
        match = pattern.fullmatch(request.target) if method == request.method else None
        # An origin may look for its routes anywhere in a path, and so find another repository or service.
        if match and not _LOOKS_LIKE_GIT.search(f"/{match[1].lower()}/") and _has_one_reading(unquote(match[1])):
            return GitEndpoint(unquote(match[1]), service)
    if any(map(_LOOKS_LIKE_GIT.search, loose_paths(readings))):
        raise Unreadable("it is not a request of git's smart protocol or of LFS, spelled as git spells it")
    return None


def _has_one_reading(repository: str) -> bool:
    """An origin may trim a name or normalise its letters, and so arrive at another repository."""
    is_trimmed = all(name == name.strip() for name in repository.split("/"))
    return is_trimmed and repository.isprintable() and unicodedata.is_normalized("NFKC", repository)


def read_lfs_batch(repository: str, body: bytes) -> Operation:
    """An upload counts as a push. The ref that it names is the client's own word, and so is not judged."""
    match strict_json.checked_object(strict_json.load(body), "the batch", frozenset(["operation"])).get("operation"):
        case "download":
            return Operation(OperationKind.FETCH, repository)
        case "upload":
            return lfs_upload(repository)
    raise Unreadable("an LFS batch is a download or an upload")


def lfs_upload(repository: str) -> Operation:
    return Operation(OperationKind.PUSH, "", repository)


class PushReader:
    """Reads what comes before a push's pack: its commands, which may be in a certificate, and its options."""

    def __init__(self, repository: str) -> None:
        self.operations: list[Operation] = []
        self.capabilities: set[str] = set()
        self.is_done = False
        """Whether all has been read, and what follows is the pack."""
        self._repository = repository
        self._unread = b""
        self._lines = 0
        self._read_line: Callable[[bytes | None], None] | None = self._first_command
        """What takes the next line, or None for a flush. It is itself None once no more lines may come."""

    def feed(self, data: bytes) -> None:
        data, at = self._unread + data, 0
        while self._read_line and len(data) >= at + 4:
            size = _packet_size(data[at : at + 4])
            if len(data) < at + size:
                break
            self._lines += 1
            if self._lines > MAX_LINES:
                raise ContentTooLarge(f"the push has over {MAX_LINES:,} refs and options")
            self._read_line(data[at + 4 : at + size] if size else None)
            at += size or 4
        self._unread = data[at:]
        if not self._read_line and self._unread:
            if not (self.operations and b"PACK".startswith(self._unread[:4])):
                raise Unreadable("something other than a pack follows its commands")
            self.is_done = len(self._unread) >= 4

    def finish(self) -> None:
        if not self.is_done and (self._read_line or self._unread):
            raise Unreadable("it ends in the middle of its commands")
        self.is_done = True

    def _first_command(self, line: bytes | None) -> None:
        if line is None:  # Git tries its credentials with an empty push before it sends a large one.
            self._read_line = None
        elif not _SHALLOW.fullmatch(line := line.removesuffix(b"\n")):
            command, _, capabilities = line.partition(b"\0")
            if not _PRINTABLE.fullmatch(capabilities):
                raise Unreadable("its capabilities are not plain text")
            self.capabilities = {word.partition("=")[0] for word in capabilities.decode().split()}
            if command == b"push-cert":
                self._read_line = self._certificate_header
            else:
                self._add_command(command)
                self._read_line = self._next_command

    def _next_command(self, line: bytes | None) -> None:
        if line is None:
            self._end_commands(None)
        else:
            self._add_command(line.removesuffix(b"\n"))

    def _certificate_header(self, line: bytes | None) -> None:
        if not (text := _certificate_line(line)):
            self._read_line = self._certificate_command
        elif text.startswith(b"push-option "):
            self._add_option(text.removeprefix(b"push-option "))
        elif not text.startswith((b"certificate version ", b"pusher ", b"pushee ", b"nonce ")):
            raise Unreadable("its certificate has an unknown header")

    def _certificate_command(self, line: bytes | None) -> None:
        if (text := _certificate_line(line)).startswith(b"-----BEGIN "):
            self._read_line = self._signature
        else:
            self._add_command(text)

    def _signature(self, line: bytes | None) -> None:
        """Git takes the last signature for the real one, and all before it for commands."""
        if (text := _certificate_line(line)) == b"push-cert-end":
            self._read_line = self._end_commands
        elif not _SIGNATURE_LINE.fullmatch(text):
            raise Unreadable("its certificate holds more than one signature")

    def _end_commands(self, line: bytes | None) -> None:
        if line is not None:
            raise Unreadable("it has commands beside its certificate")
        self._read_line = self._option if "push-options" in self.capabilities else None

    def _option(self, line: bytes | None) -> None:
        if line is None:
            self._read_line = None
        else:
            self._add_option(line.removesuffix(b"\n"))

    def _add_command(self, line: bytes) -> None:
        match = _COMMAND.fullmatch(line)
        if not match or len(match[1]) != len(match[2]) or len(match[3]) > _MAX_REF:
            raise Unreadable(f"a command is not two object ids and a ref of up to {_MAX_REF:,} bytes")
        if _BAD_REF.search(ref := match[3].decode(errors="replace")) or "\ufffd" in ref:
            raise Unreadable("a ref's name is not valid")
        kind = OperationKind.PUSH if match[2].strip(b"0") else OperationKind.DELETE
        self.operations.append(Operation(kind, ref, self._repository))

    def _add_option(self, text: bytes) -> None:
        name = strict_json.checked_text(text.partition(b"=")[0].decode(errors="replace"), "a push option's name")
        self.operations.append(Operation(OperationKind.PUSH_OPTION, name, self._repository))


def rejection(reader: PushReader, reason: Callable[[Operation], str], message: str) -> bytes:
    """Return the report of a push that changed nothing. `reason` and `message` must be printable ASCII."""
    refs = (each for each in reader.operations if each.kind is not OperationKind.PUSH_OPTION)
    lines = ["unpack ok", *(f"ng {each.name} {reason(each)}" for each in refs)]
    report = b"".join(_packet(f"{line}\n".encode()) for line in lines) + _FLUSH
    if not reader.capabilities & {"side-band", "side-band-64k"}:
        return report
    return b"".join([*_in_band(2, f"{message}\n".encode()), *_in_band(1, report), _FLUSH])


def _in_band(band: int, data: bytes) -> Iterator[bytes]:
    size = 995  # The older side-band allows no more.
    return (_packet(bytes([band]) + data[start : start + size]) for start in range(0, len(data), size))


def _packet(data: bytes) -> bytes:
    return b"%04x%s" % (len(data) + 4, data)


def _packet_size(digits: bytes) -> int:
    if not _SIZE.fullmatch(digits) or not ((size := int(digits, 16)) == 0 or 4 < size <= _MAX_PACKET):
        raise Unreadable("it is not made of git's pkt-lines")
    return size


def _certificate_line(line: bytes | None) -> bytes:
    """Git joins a certificate's packets before it splits them into lines, so each must be exactly one line."""
    if line is None or not line.endswith(b"\n") or b"\n" in line[:-1] or b"\0" in line:
        raise Unreadable("its certificate is not sent a line at a time")
    return line[:-1]
