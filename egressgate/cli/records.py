"""An audit record as one line for people. The log may be anyone's file, so no field's type is assumed."""

from egressgate.cli.output import VERDICT_STYLES
from egressgate.proxy.audit.chain import Record
from egressgate.proxy.common.units import format_size
from egressgate.proxy.policy.destination import join_authority

type Part = tuple[str, str]


def describe(record: Record) -> list[Part]:
    event = str(record["event"])
    label = str(record.get("verdict", event))
    when = str(record.get("time", "")).replace("T", " ")[:19]
    when += " UTC" * (when != "")
    parts = [(when, "dim"), (f"{label:<10}", VERDICT_STYLES.get(label, "dim"))]
    if event == "policy":
        parts += _policy(record)
    elif event == "team":
        action = str(record.get("action"))
        parts += [(action, "bold red" if action == "rejected" else ""), (str(record.get("team")), "")]
        parts.append((str(record.get("detail") or ""), ""))
    elif event == "firewall":
        action = str(record.get("action"))
        parts += [(action, "yellow" if action == "repaired" else "bold red"), (str(record.get("detail")), "")]
    elif event == "taint":
        about = (record.get(key) for key in ("agent", "taint", "folder", "detail"))
        parts += [(str(record.get("action")), "yellow"), *((str(each), "") for each in about if each)]
        parts.append((f"by {record['actor']}" if "actor" in record else "", "dim"))
    elif event in ("token", "halt", "approval", "secrets"):
        parts += _action(record)
    else:
        has_bytes = event in ("close", "request", "progress")
        parts += [(f"{_who(record):<15}", "dim"), (f"{_where(record):<32}", "dim" if has_bytes else "bold")]
        parts += _transfer(record) if has_bytes else _decision(record)
    spaced = [(f"{text}  ", style) for text, style in parts if text]
    return [*spaced[:-1], (spaced[-1][0].rstrip(), spaced[-1][1])]


def _who(record: Record) -> str:
    agent = record.get("agent")
    return str(record.get("client") or "-") if agent in (None, "anonymous") else str(agent)


def _where(record: Record) -> str:
    where = join_authority(str(record.get("host") or "-"), record.get("port")) + str(record.get("path") or "")
    if record["event"] == "dns":
        return f"DNS {record.get('type') or '-'} {where}"
    return where if record.get("method") in (None, "CONNECT") else f"{record['method']} {where}"


def _decision(record: Record) -> list[Part]:
    allowed = record.get("verdict") == "allow"
    parts = [] if record.get("reason") == "allowed" else [(str(record.get("reason")), "")]
    parts += [(str(record[key]), "") for key in ("operation", "secret_kind") if record.get(key)]
    if "cause" in record:
        parts.append((f"for {record['cause']}", ""))
    if "presented" in record:
        parts.append((f"named {record['presented'] or 'nothing'}", ""))
    if not allowed and record.get("address"):
        parts.append((f"at {record['address']}", ""))
    if "count" in record:
        parts.append((f"x{record['count']}", "bold"))
    if record.get("rule"):
        parts.append((f"rule {record['rule']}", "dim"))
    if record.get("credential"):
        parts.append((f"with secret {record['credential']}", "dim"))
    if record.get("owner"):
        parts.append((f"ask {record['owner']}", "dim"))
    if record.get("purpose"):
        parts.append((f"({record['purpose']})", "dim"))
    return parts


def _action(record: Record) -> list[Part]:
    subject = " for ".join(str(record[key]) for key in ("name", "agent", "principal") if record.get(key))
    what = _where(record) if record.get("host") else ""
    notes = {
        "": record.get("approval") or record.get("token"),
        "until ": record.get("until") or record.get("expires"),
        "by ": record.get("actor"),
    }
    return [
        (str(record.get("action")), "cyan"),
        (subject, ""),
        (what, "bold"),
        *((f"{label}{value}", "dim") for label, value in notes.items() if value),
    ]


def _transfer(record: Record) -> list[Part]:
    up, down = (size if isinstance(size, int) else 0 for size in (record.get("bytes_up"), record.get("bytes_down")))
    moved = f"{format_size(up)} up, {format_size(down)} down"
    rule = (f"rule {record['rule']}" if record.get("rule") else "", "dim")
    if record["event"] == "progress":
        return [(f"another {moved}", "dim"), rule]
    reason = "" if record.get("reason") == "done" else str(record.get("reason"))
    parts = [(reason, "yellow"), (f"{moved}, {record.get('seconds')} s", "dim")]
    if record["event"] == "close":
        return parts
    removed = f"without its upgrade to {record['upgrade_removed']}" if record.get("upgrade_removed") else ""
    redacted = f"redacted {record['redacted']}" if record.get("redacted") else ""
    return [(str(record.get("status") or "no response"), ""), (removed, "yellow"), (redacted, "yellow"), *parts, rule]


def _policy(record: Record) -> list[Part]:
    if record.get("action") == "rejected":
        return [("rejected", "bold red"), (str(record.get("detail")), "")]
    rules = f"{record.get('allows')} allow, {record.get('denies')} deny, mode {record.get('mode')}"
    return [(f"{record.get('action')} {record.get('policy')}", ""), (rules, "dim")]
