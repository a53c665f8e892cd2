"""Rules for a person to read, as YAML that loads. Whatever a sandbox or a foreign file chose is quoted or escaped."""

import json
from collections.abc import Iterator

from msgspec import Struct, field

from egressgate.proxy.common.text import escape_controls

_MAX_COMMENT = 400


class DraftRule(Struct):
    rule: dict[str, object]
    comment: str = ""


class Note(Struct):
    """A note on something that was left out of the rules, or changed on the way in."""

    what: str
    why: str
    rule: dict[str, object] | None = None
    names: list[str] | None = None
    """What to write as a rule's `names` under `packages`."""


class Draft(Struct):
    title: str
    allow: list[DraftRule] = field(default_factory=list)
    deny_explicit: list[DraftRule] = field(default_factory=list)
    asides: list[Note] = field(default_factory=list)

    def __str__(self) -> str:
        return "".join(f"{line}\n" for line in self._lines())

    def _lines(self) -> Iterator[str]:
        yield from (_comment(self.title), "egress:")
        for key, items in (("allow", self.allow), ("deny_explicit", self.deny_explicit)):
            if items or key == "allow":
                yield f"  {key}:"
            for item in items:
                yield f"    - {_flow(item.rule)}" + (f"  {_comment(item.comment)}" if item.comment else "")
        if self.asides:
            yield from ("", "# To look at:")
        for aside in self.asides:
            yield _comment(f"{aside.what}: {aside.why}")
            if aside.rule:
                yield f"#   - {_flow(aside.rule)}"
            if aside.names:
                yield from ("#   names:", *(f"#     - {_value(name)}" for name in aside.names))


def ports_key(ports: list[int]) -> dict[str, object]:
    return {"port": ports[0]} if len(ports) == 1 else {"ports": ports}


def _flow(rule: dict[str, object]) -> str:
    return "{" + ", ".join(f"{key}: {_value(value)}" for key, value in rule.items()) + "}"


def _value(value: object) -> str:
    """Escape only what cannot be seen. JSON's own escapes have surrogates, which YAML does not accept."""
    return escape_controls(json.dumps(value, ensure_ascii=False))


def _comment(text: str) -> str:
    return f"# {escape_controls(text[:_MAX_COMMENT])}{'...' * (len(text) > _MAX_COMMENT)}"
