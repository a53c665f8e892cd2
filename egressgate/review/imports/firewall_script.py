"""Reading a firewall script, such as a dev container's init-firewall.sh, without running any of it.

A host counts only if it reaches a command that changes the firewall: as an argument, or through a variable, a loop or a
function. So the hosts with which such scripts test that the firewall blocks are never allowed.
"""

import re
from collections.abc import Iterator
from enum import IntEnum
from itertools import pairwise
from typing import NamedTuple

from msgspec import Struct

from egressgate.proxy.policy.destination import join_authority
from egressgate.proxy.policy.load.document import ValueCounter
from egressgate.proxy.policy.load.files import MAX_VALUES
from egressgate.review.draft import Note
from egressgate.review.imports.translate import ImportedEntry, ImportedRule

_QUOTED = r"""'[^']*+'|"(?:[^"\\]|\\.)*+"|\\."""
_SUBSTITUTION = rf"\$\((?:{_QUOTED}|[^()]|\([^()]*+\))*+\)?"
_TOKEN = re.compile(
    r"(?P<blank>[ \t]+|\\\n|#[^\n]*)|(?P<end>[\n;&|]+)"
    r"|(?P<document><<-?[ ]*['\"]?(?P<mark>\w+)['\"]?(?P<text>.*?)(?:^[ \t]*(?P=mark)$|\Z))"
    r"|\w+\+?=\((?:#[^\n]*+|[^)])*+\)?"
    rf"|(?:{_SUBSTITUTION}|(?!\\\n)(?:{_QUOTED})|[^\s;&|\\])++",
    re.DOTALL | re.MULTILINE,
)
_ASSIGNMENT = re.compile(r"(\w+)(\+?)=(.*)", re.DOTALL)
_PIECE = re.compile(r"(?<!\S)#[^\n]*|\$\{?(?P<variable>\w+)(?::?[-=])?|(?P<word>[^\s\"'(){},;|$\\]+)")
_HOST = re.compile(r"(\*?\.)?([\w-]+\.)+[a-z][a-z0-9-]+(:\d+)?|(\d+\.){3}\d+(/\d+)?", re.IGNORECASE)
_LOOKUP = re.compile(r"\b(dig|getent|host|nslookup|drill|echo|printf)\b")
_FORBIDS = re.compile(r"block|deny|denied|black|forbid|banned", re.IGNORECASE)
_PREFIXES = frozenset(("do", "then", "else", "if", "elif", "!", "{", "sudo", "local", "readonly", "export", "declare"))
_GITHUB = ("github.com", "api.github.com")


class _Effect(IntEnum):
    """What some commands do with a host. Where they do several things, the last of these counts."""

    NOTHING = 0
    ALLOW = 1
    DENY = 2


class _Word(NamedTuple):
    line: int
    text: str


class _Block(Struct):
    """A loop or a function that has not ended yet."""

    hosts: list[_Word]
    function: str | None = None
    effect: _Effect = _Effect.NOTHING


def read_script(text: str) -> Iterator[ImportedEntry]:
    script = _Script()
    for command in _commands("\n".join(map(str.rstrip, text.split("\n")))):
        script.read(command)
    yield from script.entries
    used = {rule.text for rule in script.entries if isinstance(rule, ImportedRule)}
    for line, host in dict.fromkeys(word for word in script.listed if word.text not in used):
        yield Note(f"line {line}, {host}", "dropped: nothing shows that the script allows it")
    if meta := re.search(r"^[^#\n]*api\.github\.com/meta", text, re.MULTILINE):
        where = f"line {text.count('\n', 0, meta.start()) + 1}"
        yield Note(where, f"narrowed from GitHub's ranges of addresses to {' and '.join(_GITHUB)}")
        yield from (ImportedRule(f"{host}:443", where) for host in _GITHUB)
    why = "it was not run, so its conditions are taken as met. If it reads hosts from another file, import that too"
    yield Note("the script", why)


def _commands(text: str) -> Iterator[list[_Word]]:
    words: list[_Word] = []
    line, at = 1, 0
    for token in _TOKEN.finditer(f"{text}\n"):
        line, at = line + text.count("\n", at, token.start()), token.start()
        if token["end"] and words:
            yield words
            words = []
        elif token["document"]:
            words.append(_Word(line, token["text"]))
        elif not (token["blank"] or token["end"]) and (words or token[0] not in _PREFIXES):
            words.append(_Word(line, token[0]))


class _Script:
    def __init__(self) -> None:
        self.entries: list[ImportedEntry] = []
        self.listed: list[_Word] = []
        """The hosts in its variables and loops."""
        self._variables: dict[str, list[_Word]] = {}
        self._functions: dict[str, _Effect] = {}
        self._blocks: list[_Block] = []
        self._counter = ValueCounter(MAX_VALUES)

    def read(self, command: list[_Word]) -> None:
        words = [word.text.strip("\"'") for word in command]
        match words:
            case ["for", _, "in", *_]:
                self._blocks.append(_Block(hosts := self._hosts(command[3:])))
                self.listed += hosts
            case ["for" | "while" | "until", *_]:
                self._blocks.append(_Block([]))
            case ["done", *rest] if self._blocks:
                block = self._blocks.pop()
                self._apply(block.effect, block.hosts + self._hosts(command[1:] if rest[:1] != ["<"] else []))
            case ["function", name, *_] | [name, "()", *_]:
                self._begin_function(name, command)
            case [name, *_] if re.fullmatch(r"[\w-]+\(\)\{?", name):
                self._begin_function(name, command)
            case ["}"] if self._blocks and self._blocks[-1].function:
                block = self._blocks.pop()
                self._functions[str(block.function)] = block.effect
            case ["ipset", *rest] if "add" in rest[:-1]:
                at = words.index("add") + 1
                self._apply(
                    _Effect.DENY if _FORBIDS.search(words[at]) else _Effect.ALLOW, self._hosts(command[at + 1 :])
                )
            case [program, *_] if re.fullmatch(r"(.*/)?ip6?tables(-\w+)?", program):
                self._read_iptables(command, words)
            case [name, *_] if name in self._functions:
                self._apply(self._functions[name], self._hosts(command[1:]))
            case _:
                self._assign(command)

    def _begin_function(self, name: str, command: list[_Word]) -> None:
        self._blocks.append(_Block([], name.partition("(")[0]))
        opening = next((at for at, word in enumerate(command) if word.text.endswith("{")), len(command))
        if body := command[opening + 1 :]:
            self.read(body)

    def _assign(self, command: list[_Word]) -> None:
        word = next((each for each in command if not each.text.startswith("-")), command[0])
        if assignment := _ASSIGNMENT.fullmatch(word.text):
            name, adds, value = assignment.groups()
            is_unknown = "$(" in value and not _LOOKUP.search(value)
            hosts = [] if is_unknown else self._hosts([_Word(word.line, value)])
            self._variables[name] = self._variables.get(name, []) + hosts if adds else hosts
            self.listed += hosts

    def _read_iptables(self, command: list[_Word], words: list[str]) -> None:
        options = {name: at + 1 for at, (name, _) in enumerate(pairwise(words))}

        def value(*names: str) -> str:
            return next((words[options[name]] for name in names if name in options), "")

        effect = {"ACCEPT": _Effect.ALLOW, "DROP": _Effect.DENY, "REJECT": _Effect.DENY}.get(value("-j", "--jump"))
        place = options.get("-d") or options.get("--destination")
        if not (effect and place) or value("-A", "-I", "--append", "--insert") in ("", "INPUT"):
            return
        hosts = self._hosts([command[place]])
        if "!" in words or (effect is _Effect.ALLOW and value("-p", "--protocol") not in ("", "tcp")):
            self.entries.append(Note(f"line {command[0].line}", "dropped: it is not about TCP, or has a negation"))
        elif effect is _Effect.ALLOW and hosts and (ports := value("--dport", "--dports")):
            self._apply(
                effect, [_Word(at, join_authority(host, port)) for at, host in hosts for port in ports.split(",")]
            )
        else:
            self._apply(effect, hosts)

    def _apply(self, effect: _Effect, hosts: list[_Word]) -> None:
        if self._blocks:
            self._blocks[-1].effect = max(self._blocks[-1].effect, effect)
        for line, host in hosts if effect else ():
            self.entries.append(ImportedRule(host, f"line {line}", deny=effect is _Effect.DENY, dots=True))

    def _hosts(self, words: list[_Word]) -> list[_Word]:
        """Return the hosts in some words, with each variable replaced by those that it holds."""
        hosts = []
        for line, text in words:
            for number, row in enumerate(text.split("\n"), line):
                for piece in _PIECE.finditer(row):
                    found = self._variables.get(piece["variable"], [])
                    if piece["word"] and _HOST.fullmatch(piece["word"]):
                        found = [_Word(number, piece["word"])]
                    self._counter.add(len(found), number)
                    hosts += found
        return hosts
