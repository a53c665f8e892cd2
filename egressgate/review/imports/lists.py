"""Reading a list of hosts: one a line, as Squid keeps them, a table, as a spreadsheet saves it, or a hosts file.

Every line becomes a rule or a note. A cell that says to forbid a host is obeyed in whichever column it stands.
"""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import takewhile

from msgspec import Struct

from egressgate.proxy.policy.agents import parse_agent
from egressgate.proxy.policy.destination import Malformed, join_authority, parse_url, split_authority
from egressgate.proxy.policy.load.problems import ParseError
from egressgate.review.draft import Note
from egressgate.review.imports.translate import ImportedEntry, ImportedRule, unless_a_word

_HOST = re.compile(r"!?\s*(\w+://\S+|[^\s.:@]*(?:\.[^\s@]+|:[^\s@]*[0-9a-f\]]))")
_NUMBER_OR_DATE = re.compile(r"[0-9]+([.:][0-9]+){1,2}|[0-9-]{10}T.*")
_COMMENT = re.compile(r'("[^"]*")|(?:^|\s)#.*')
_ALLOWS = re.compile(r"allow(ed)?|permit(ted)?|accept(ed)?|approved|active|enabled|yes|y|true|1", re.IGNORECASE)
_DENIES = re.compile(
    r"(deny|denied|block(ed)?|black|disallow(ed)?|not allowed|forbid(den)?|reject(ed)?|banned|drop)(list(ed)?)?",
    re.IGNORECASE,
)
_HOSTS_LINE = re.compile(
    r"\s*((?:\d+\.){3}\d+|[0-9a-f]*:[0-9a-f]*:[0-9a-f:]*(?:%\w+)?)((?:\s+[^\s,;|]+)+)\s*", re.IGNORECASE
)
_NOWHERE = re.compile(r"0\.0\.0\.0|127\.0\.0\.1|::1?")
_OWN_NAMES = re.compile(r"localhost(\.localdomain)?|[^.]*|0\.0\.0\.0")
_HEADINGS = {
    "host": r"(\w+ )?(host|domain|fqdn|url|endpoint|destination|site|website)( ?name)?s?|(ip )?address(es)?",
    "port": r"(\w+ )?ports?",
    "action": r"action|verdict|decision|status|access|allow(ed)?|approved|enabled|active",
    "agent": r"agent",
    "purpose": r"purpose|reason|why|justification|description|comments?|notes?",
}


class _Row(Struct, frozen=True):
    line: int
    cells: list[str]


def looks_like_a_list(text: str) -> bool:
    """Return whether at least half of the lines name a host, apart from any titles above the first that does."""
    lines = (re.split(r"[,;\t|]", line[:1000]) for line in _without_comments(text) if line.strip(" ,;\t|"))
    have_hosts = [any(_is_host(_bare(cell)) for cell in cells) for cells in lines]
    return any(have_hosts) and 2 * sum(have_hosts) >= len(have_hosts) - have_hosts.index(True)


def looks_like_a_hosts_file(text: str) -> bool:
    """Return whether each line has an address and then names, of which one at least is plainly a host's."""
    lines = [_HOSTS_LINE.fullmatch(line) for line in _without_comments(text) if line.strip()]
    names = (name for line in lines if line for name in line[2].split())
    return all(lines) and any(name == "localhost" or _is_host(name) for name in names)


def read_hosts_file(text: str) -> Iterator[ImportedEntry]:
    """A name that leads nowhere is blocked. Any other line only gives an address, and allows nothing."""
    for number, line in enumerate(_without_comments(text), 1):
        if not line.strip():
            continue
        if not (entry := _HOSTS_LINE.fullmatch(line)):
            raise ParseError(number, "a line of a hosts file has an address, and then names. Mend this one.")
        for name in entry[2].split():
            if _OWN_NAMES.fullmatch(name.lower()) and (_NOWHERE.fullmatch(entry[1]) or name.startswith("ip6-")):
                continue
            if _NOWHERE.fullmatch(entry[1]):
                yield ImportedRule(name, f"line {number}", deny=True)
            else:
                why = "dropped: a hosts file gives its address, and does not allow it. If it is needed, add this rule"
                yield Note(f"line {number}, {name}", why, {"host": name, "port": 443, "resolves_to": [entry[1]]})


def read_list(text: str, *, deny: bool = False) -> Iterator[ImportedEntry]:
    """With `deny`, the list is of hosts to forbid."""
    if squid := re.search(r"^[ \t]*(acl|http_access)\s", text, re.MULTILINE):
        why = "this is Squid's configuration, and not one of its lists. Give --format squid."
        raise ParseError(text.count("\n", 0, squid.start()) + 1, why)
    lines = _without_comments(text)
    delimiter = max(",;\t|", key=lambda each: sum(each in line.strip() for line in lines))
    rows = _rows(lines, delimiter)
    titles = list(takewhile(lambda row: not any(map(_is_host, row.cells)), rows))
    header = next((row for row in reversed(titles) if "host" in _columns(row) and sum(map(bool, row.cells)) > 1), None)
    if header:
        yield from (_heading(row, deny) for row in titles if row.line < header.line)
        _refuse_denies_below(header, deny)
        columns = _columns(header)
        if unread := [name for at, name in enumerate(header.cells) if name and at not in columns.values()]:
            yield Note(f"line {header.line}, {', '.join(unread)}", "dropped: these columns have no equivalent")
        # Under a header, a # within a row belongs to its cell.
        whole = [line * (not line.lstrip().startswith("#")) for line in text.split("\n")]
        rows = [row for row in _rows(whole, delimiter) if row.line > header.line]
    elif columns := _guess_columns(rows):
        read = " and ".join(f"column {at + 1} as the {name}" for name, at in columns.items())
        yield Note("the table", f"it has no header, so the import reads {read}. Any other column is dropped")
    for row in rows:
        yield from [_heading(row, deny)] if _is_heading(row, columns) else _read_row(row, columns, deny)


def _is_heading(row: _Row, columns: dict[str, int]) -> bool:
    if any(map(_is_host, row.cells)):
        return False
    words = " ".join(row.cells).split()
    is_about_denies = any(_DENIES.fullmatch(word.strip("[]:")) for word in words)
    is_prose = len(words) > 1 and not any("." in word.strip(".") for word in words)
    has_fields = bool(columns) and sum(map(bool, row.cells)) > 1
    return "host" in _columns(row) or ((is_about_denies or is_prose) and not has_fields)


def _heading(row: _Row, deny: bool) -> Note:
    _refuse_denies_below(row, deny)
    text = " ".join(filter(None, row.cells))
    return Note(str(ImportedRule(text, f"line {row.line}")), "dropped: it is a heading, and not a host")


def _refuse_denies_below(heading: _Row, deny: bool) -> None:
    """Raise if the hosts below a heading seem to be forbidden, and would be imported as allowed."""
    if not deny and any(map(_DENIES.fullmatch, re.findall(r"[a-zA-Z]+", " ".join(heading.cells)))):
        why = "this seems to head a list of hosts to forbid. Import those with --deny, or reword this line."
        raise ParseError(heading.line, why)


def _read_row(row: _Row, columns: dict[str, int], deny: bool) -> Iterator[ImportedEntry]:
    where, fields = f"line {row.line}", {name: "".join(row.cells[at : at + 1]) for name, at in columns.items()}
    if deny and any(cell.startswith("!") or cell.lower() in ("allow", "allowed") for cell in row.cells):
        raise ParseError(row.line, "--deny is for a plain list of hosts, with no exceptions. Remove this one.")
    deny = deny or any(_DENIES.fullmatch(cell.rstrip(".")) for cell in row.cells)
    if not deny and not _ALLOWS.fullmatch(fields.get("action", "yes").rstrip(".")):
        yield Note(str(ImportedRule(fields["host"], where)), "dropped: its row says neither allow nor deny")
        return
    try:
        agent = parse_agent(fields["agent"]) if fields.get("agent") else None
    except ValueError as error:
        raise ParseError(row.line, f"{error}. Mend this row's agent.") from None
    for cell in [fields["host"]] if columns else filter(None, row.cells):
        if not cell:
            yield Note(where, "dropped: its host is empty")
        for text in _with_ports(cell.removeprefix("!").strip(), fields.get("port", "")) if cell else ():
            forbids = deny or cell.startswith("!")
            yield unless_a_word(ImportedRule(text, where, forbids, agent, dots=True, purpose=fields.get("purpose", "")))


def _with_ports(host: str, ports: str) -> list[str]:
    """Return the host with each of the ports that its row lists."""
    with suppress(Malformed):
        if "://" in host and (url := parse_url(host)).path == "/":
            host = str(url.destination.host if ports else url.destination)
    listed = [] if ports.lower() in ("*", "any", "all") else re.findall(r"[^\s,;]+", ports)
    listed = [port.removesuffix(".0") for port in listed]  # A spreadsheet may save a whole number so.
    with suppress(Malformed):
        if (own := split_authority(host)[1]) and listed == [str(own)]:
            return [host]
    return [join_authority(host.strip("[]"), port) for port in listed] or [host]


def _columns(header: _Row) -> dict[str, int]:
    """Return the column of each heading that is known."""
    names = [re.sub(r"[\W_]+", " ", cell.lower()).strip() for cell in header.cells if not _is_host(cell)]
    if len(names) < len(header.cells):
        return {}
    places = {key: [at for at, name in enumerate(names) if re.fullmatch(_HEADINGS[key], name)] for key in _HEADINGS}
    # Of "source host" and "destination host", it is the second that is wanted.
    places["host"] = [at for at in places["host"] if not names[at].startswith(("source", "src", "client"))]
    return {key: found[0] for key, found in places.items() if found}


def _guess_columns(rows: list[_Row]) -> dict[str, int]:
    """Return where the hosts and ports are in a table with no header. With no columns, each cell is a host."""
    rows = [row for row in rows if any(map(_is_host, row.cells))]
    if all(_is_host(cell) for row in rows for cell in row.cells if cell):
        return {}
    host = Counter(next(at for at, cell in enumerate(row.cells) if _is_host(cell)) for row in rows).most_common()[0][0]
    following = [cell for row in rows for cell in row.cells[host + 1 : host + 2] if cell]
    return {"host": host} | ({"port": host + 1} if following and all(map(str.isdecimal, following)) else {})


def _rows(lines: list[str], delimiter: str) -> list[_Row]:
    ended = (f"{line.strip(' ')}\n" for line in lines)
    reader = csv.reader(ended, delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        rows = [_Row(reader.line_num, [_bare(cell) for cell in cells]) for cells in reader]
    except csv.Error:
        raise ParseError(reader.line_num, "a quote is not closed properly, here or above. Close it.") from None
    return [row for row in rows if any(row.cells)]


def _without_comments(text: str) -> list[str]:
    return [_COMMENT.sub(r"\1", line) for line in text.split("\n")]


def _bare(cell: str) -> str:
    """Return a cell without the bullet, quotes or separator that may surround it."""
    return re.sub(r"""^(["'])(.*)\1$""", r"\2", re.sub(r"^[-*] ", "", cell.strip().rstrip(",;"))).strip()


def _is_host(cell: str) -> bool:
    return bool(_HOST.fullmatch(cell[:1000].lower())) and not _NUMBER_OR_DATE.fullmatch(cell)
