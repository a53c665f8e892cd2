"""Audit records as events of the Open Cybersecurity Schema Framework. Every record gives exactly one valid event.

What has no place in its event's class goes into `unmapped`. A record of an unknown kind, or with a value of the wrong
type, becomes a Base Event, so that nothing in a log can stop an export.
"""

import time
from datetime import datetime
from enum import IntEnum
from functools import cached_property, lru_cache
from ipaddress import ip_address
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from egressgate.proxy.audit.chain import Record
from egressgate.proxy.audit.reading import Position
from egressgate.proxy.common.version import __version__
from egressgate.proxy.policy.decision import Reason, Verdict
from egressgate.proxy.telemetry.metrics import aims_at_metadata

type Event = dict[str, Any]

VERSION = "1.8.0"
OTHER = 99


class Class(IntEnum):
    BASE = 0
    FINDING = 2004
    ACCOUNT = 3001
    ENTITY = 3004
    NETWORK = 4001
    HTTP = 4002
    DNS = 4003
    ERROR = 6008


class _Captioned(IntEnum):
    @cached_property
    def fields(self) -> Event:
        """The two attributes that give this value, such as `severity_id` and `severity`."""
        attribute = type(self).__name__.lower()
        return {f"{attribute}_id": self.value, attribute: self.name.title()}


class Severity(_Captioned):
    INFORMATIONAL = 1
    LOW = 2
    MEDIUM = 3
    HIGH = 4


class Status(_Captioned):
    SUCCESS = 1
    FAILURE = 2


class Action(_Captioned):
    ALLOWED = 1
    DENIED = 2
    OBSERVED = 3
    OTHER = OTHER


class Disposition(_Captioned):
    ALLOWED = 1
    BLOCKED = 2
    DELAYED = 14
    DETECTED = 15


_CATEGORIES = {
    0: "Uncategorized",
    2: "Findings",
    3: "Identity & Access Management",
    4: "Network Activity",
    6: "Application Activity",
}
_METHODS = ("Connect", "Delete", "Get", "Head", "Options", "Post", "Put", "Trace", "Patch")
_CLASSES: dict[Class, tuple[str, dict[str, int]]] = {
    Class.BASE: ("Base Event", {}),
    Class.FINDING: ("Detection Finding", {"Create": 1}),
    Class.ACCOUNT: ("Account Change", {"Create": 1, "Enable": 2, "Disable": 5, "Delete": 6}),
    Class.ENTITY: (
        "Entity Management",
        {"Create": 1, "Update": 3, "Delete": 4, "Activate": 10, "Deactivate": 11, "Suspend": 12, "Resume": 13},
    ),
    Class.NETWORK: ("Network Activity", {"Open": 1, "Close": 2, "Reset": 3, "Fail": 4, "Refuse": 5, "Traffic": 6}),
    Class.HTTP: ("HTTP Activity", {method: number for number, method in enumerate(_METHODS, 1)}),
    Class.DNS: ("DNS Activity", {"Query": 1}),
    Class.ERROR: ("Application Error", {"General Error": 1}),
}


def classify(of_class: Class, activity: str) -> Event:
    """Start an informational event. An activity that the class lacks is Other, under the name that is given."""
    name, activities = _CLASSES[of_class]
    number, category = activities.get(activity, OTHER), of_class // 1000
    return {
        "category_uid": category,
        "category_name": _CATEGORIES[category],
        "class_uid": of_class.value,
        "class_name": name,
        "activity_id": number,
        "activity_name": activity,
        "type_uid": of_class * 100 + number,
        "type_name": f"{name}: {'Other' if number == OTHER else activity}",
        **Severity.INFORMATIONAL.fields,
    }


LOSS = "export_loss"
"""The `event` of the record that the exporter makes to say that others will never arrive. No log holds one."""

_PRODUCT = {"name": "egressgate", "vendor_name": "egressgate", "version": __version__}
_PROFILES = ("host", "security_control")
_FIREWALL, _OUTBOUND, _ADMIN, _SERVICE = 9, 2, 2, 4
"""OCSF's numbers for a type of device, a direction, and two types of user."""

_VERDICTS: dict[str | None, tuple[Action, Disposition, Severity]] = {
    Verdict.ALLOW: (Action.ALLOWED, Disposition.ALLOWED, Severity.INFORMATIONAL),
    Verdict.DENY: (Action.DENIED, Disposition.BLOCKED, Severity.LOW),
    Verdict.WOULD_DENY: (Action.OBSERVED, Disposition.DETECTED, Severity.LOW),
    Verdict.ASK: (Action.OTHER, Disposition.DELAYED, Severity.LOW),
}
_FAILURES = {
    *(Reason.DNS_FAILED, Reason.CONNECT_FAILED, Reason.CONNECT_TIMEOUT, Reason.ORIGIN_ERROR),
    *(Reason.UPSTREAM_UNREACHABLE, Reason.UPSTREAM_AUTH_FAILED, Reason.UPSTREAM_REFUSED),
}
_TOKEN_ACTIVITIES = {
    "issued": "Create",
    "revoked": "Disable",
    "released": "Enable",
    "admin_added": "Create",
    "admin_removed": "Delete",
}
_APPROVAL_ACTIVITIES = {"requested": "Create", "approved": "Activate", "denied": "Deactivate", "expired": "Delete"}
_HALT_ACTIVITIES = {"halted": "Suspend", "lifted": "Resume"}
_TAINT_ACTIVITIES = {"tainted": "Create", "cleared": "Delete", "folder_cleared": "Delete"}
_RELOAD_ACTIVITIES = {"loaded": "Update", "rejected": "Update"}

type _Count = Annotated[int, Meta(ge=0, lt=2**62)]


class _Types(Struct):
    """The types that a record's fields must have before they may go into an event's own attributes."""

    seq: _Count
    time: Annotated[datetime, Meta(tz=True)]
    instance: str | None = None
    id: str | None = None
    client: str | None = None
    agent: str | None = None
    principal: str | None = None
    team: str | None = None
    token: str | None = None
    container: str | None = None
    actor: str | None = None
    action: str | None = None
    approval: str | None = None
    name: str | None = None
    taint: str | None = None
    verdict: str | None = None
    reason: str | None = None
    detail: str | None = None
    rule: str | None = None
    purpose: str | None = None
    policy: str | None = None
    host: str | None = None
    address: str | None = None
    port: Annotated[int, Meta(ge=0, le=65535)] | None = None
    method: str | None = None
    path: str | None = None
    type: str | None = None
    status: _Count | None = None
    count: _Count | None = None
    seconds: Annotated[float, Meta(ge=0, le=2**40)] | None = None
    bytes_up: _Count = 0
    bytes_down: _Count = 0
    reported_up: _Count = 0
    reported_down: _Count = 0


def to_ocsf(record: Record) -> Event:
    try:
        moment = msgspec.convert(record, _Types).time
    except msgspec.ValidationError:
        return _unreadable(record)
    rest = {name: value for name, value in record.items() if value is not None}  # Each step takes what it maps.
    for name in ("v", "time", "prev", "hash", "hmac"):
        rest.pop(name, None)
    kind = rest.pop("event")
    metadata = _metadata(record) | _present(
        sequence=rest.pop("seq"), correlation_uid=rest.pop("id", None), tenant_uid=rest.pop("team", None)
    )
    event = _by_kind(kind, rest, metadata)
    if event["class_uid"] != Class.ACCOUNT:  # There, `policy` means one that is attached to the account.
        event |= _present(policy=(digest := rest.pop("policy", None)) and {"uid": digest})
    event |= _present(
        time=round(moment.timestamp() * 1000),
        metadata=metadata,
        device=(instance := rest.pop("instance", None)) and {"type_id": _FIREWALL, "name": instance},
        firewall_rule=(rule := rest.pop("rule", None)) and _present(uid=rule, desc=rest.pop("purpose", None)),
        actor=_actor(rest),
        message=rest.pop("detail", None),
        count=rest.pop("count", None),
    )
    return event | {"unmapped": rest} if rest else event


def _by_kind(kind: str, rest: Record, metadata: Event) -> Event:
    has_endpoint = _as_address(rest.get("client")) or rest.get("host")
    match kind:
        case "decision" if has_endpoint:
            return _decision(rest)
        case "request" if has_endpoint:
            return _http(rest) | _ending(rest)
        case "progress" if has_endpoint:
            return classify(Class.NETWORK, "Traffic") | _endpoints(rest) | _traffic(rest)
        case "close" if has_endpoint:
            reason = rest.get("reason")
            activity = "Close" if reason == Reason.DONE else "Fail" if reason in _FAILURES else "Reset"
            return classify(Class.NETWORK, activity) | _endpoints(rest) | _ending(rest)
        case "dns" if _as_address(rest.get("client")):
            control = _control(rest)
            query = {"hostname": rest.pop("host", "")} | _present(type=rest.pop("type", None))
            return classify(Class.DNS, "Query") | control | {"query": query, "src_endpoint": _source(rest)}
        case "token":
            return _token(rest)
        case "approval":
            entity = {"name": "approval"} | _present(uid=rest.pop("approval", None), user=_agent_as_user(rest))
            return _management(Class.ENTITY, _APPROVAL_ACTIVITIES, rest) | _entity("Approval", entity)
        case "halt":
            entity = {"name": rest.get("host") or rest.get("agent") or "*"}
            event = _management(Class.ENTITY, _HALT_ACTIVITIES, rest) | Severity.MEDIUM.fields
            return event | _entity("Hosts" if rest.get("host") else "Agents", entity)
        case "taint":
            entity = {"name": rest.pop("taint", "")} | _present(user=_agent_as_user(rest))
            return (
                _management(Class.ENTITY, _TAINT_ACTIVITIES, rest) | Severity.MEDIUM.fields | _entity("Taint", entity)
            )
        case "policy" | "secrets" | "issuers" | "advisories":
            event = _management(Class.ENTITY, _RELOAD_ACTIVITIES, rest)
            return event | _entity(kind.title(), {"name": kind})
        case "team":
            event = _management(Class.ENTITY, _RELOAD_ACTIVITIES, rest)
            return event | _entity("Team", {"name": metadata.get("tenant_uid", kind)})
        case "firewall":
            severity = Severity.MEDIUM if rest.get("action") == "repaired" else Severity.HIGH
            finding = {"uid": metadata["uid"], "title": "The sandboxes' firewall was changed"}
            details = _present(finding_info=finding, is_alert=True, status_code=rest.pop("action", None))
            return classify(Class.FINDING, "Create") | severity.fields | details
        case _ if kind == LOSS or (kind == "decision" and "lost" in rest):  # The second is the log's own failure.
            code = _present(status_code=rest.pop("reason", None))
            return classify(Class.ERROR, "General Error") | Severity.HIGH.fields | Status.FAILURE.fields | code
        case _:
            return classify(Class.BASE, kind)


def _decision(rest: Record) -> Event:
    if rest.get("method", "CONNECT") != "CONNECT":
        control = _control(rest)
        return _http(rest) | control
    if rest.get("verdict") == Verdict.DENY:
        activity = "Fail" if rest.get("reason") in _FAILURES else "Refuse"
    else:
        activity = "Ask" if rest.get("verdict") == Verdict.ASK else "Open"
    return classify(Class.NETWORK, activity) | _control(rest) | _endpoints(rest)


def _control(rest: Record) -> Event:
    """Return what the proxy decided, in the words of the Security Control profile."""
    if rest.get("verdict") not in _VERDICTS:
        return {}
    verdict, reason = rest.pop("verdict"), rest.pop("reason", None)
    action, disposition, severity = _VERDICTS[verdict]
    event = action.fields | disposition.fields | severity.fields | _present(status_code=reason)
    target = rest.get("address") or rest.get("host", "")
    if reason == Reason.SECRET_DETECTED or (verdict == Verdict.DENY and aims_at_metadata(target)):
        event |= Severity.HIGH.fields | {"is_alert": True}
    return event


def _http(rest: Record) -> Event:
    method = rest.get("method", "")
    event = classify(Class.HTTP, method.title() if method.isupper() else "Other")
    request = _present(
        http_method=None if event["activity_id"] == OTHER else rest.pop("method"),
        url=(path := rest.pop("path", None)) and _present(path=path, hostname=rest.get("host"), port=rest.get("port")),
    )
    response = {"http_response": {"code": rest.pop("status")}} if "status" in rest else {}
    return event | _endpoints(rest) | {"http_request": request} | response


def _endpoints(rest: Record) -> Event:
    host, destination = rest.pop("host", ""), None
    if host:
        address = _as_address(rest.pop("address")) if _as_address(rest.get("address")) else None
        literal = _as_address(host)
        destination = _present(hostname=None if literal else host, ip=address or literal, port=rest.pop("port", None))
    connection = {"direction_id": _OUTBOUND, "protocol_name": "tcp"}
    return _present(src_endpoint=_source(rest), dst_endpoint=destination, connection_info=connection)


def _source(rest: Record) -> Event | None:
    if not _as_address(rest.get("client")):
        return None
    return _present(ip=_as_address(rest.pop("client")), name=rest.pop("container", None))


def _traffic(rest: Record) -> Event:
    """`traffic` has only the bytes that no earlier event gave, so a sum over any events counts each byte once."""
    up = max(0, rest.pop("bytes_up", 0) - rest.pop("reported_up", 0))
    down = max(0, rest.pop("bytes_down", 0) - rest.pop("reported_down", 0))
    return {"traffic": _bytes(up, down)}


def _ending(rest: Record) -> Event:
    total = _bytes(rest.get("bytes_up", 0), rest.get("bytes_down", 0))
    reason, seconds = rest.pop("reason", None), rest.pop("seconds", None)
    status = Status.SUCCESS if reason == Reason.DONE else Status.FAILURE
    duration = None if seconds is None else round(seconds * 1000)
    return _traffic(rest) | status.fields | _present(cumulative_traffic=total, status_code=reason, duration=duration)


def _bytes(up: int, down: int) -> Event:
    return {"bytes_out": up, "bytes_in": down, "bytes": up + down}


def _token(rest: Record) -> Event:
    user = _agent_as_user(rest) or {"name": rest.pop("name", ""), "type_id": _ADMIN}
    if token := rest.pop("token", None):
        user["programmatic_credentials"] = [{"uid": token}]
    return _management(Class.ACCOUNT, _TOKEN_ACTIVITIES, rest) | {"user": user}


def _management(of_class: Class, activities: dict[str, str], rest: Record) -> Event:
    action = rest.pop("action", "")
    outcome = Status.FAILURE.fields | Severity.MEDIUM.fields if action in ("rejected", "undone") else None
    event = classify(of_class, activities.get(action, action or "Other"))
    return event | (outcome or Status.SUCCESS.fields) | {"status_code": action}


def _entity(type: str, entity: Event) -> Event:
    return {"entity": {"type_id": OTHER, "type": type, **entity}}


def _agent_as_user(rest: Record) -> Event | None:
    return {"name": rest["agent"], "type_id": _SERVICE} if "agent" in rest else None


def _actor(rest: Record) -> Event | None:
    """The actor is whoever used the admin API, or else the agent, with the person for whom it acts."""
    if "actor" in rest:
        return {"user": {"name": rest.pop("actor"), "type_id": _ADMIN}}
    actor = _present(
        app_name=rest.pop("agent", None),
        user=(principal := rest.pop("principal", None)) and {"name": principal},
        session=(token := rest.pop("token", None)) and {"credential_uid": token},
    )
    return actor or None


def _unreadable(record: Record) -> Event:
    raw = msgspec.json.encode(record).decode()
    event = {"time": time.time_ns() // 10**6, "metadata": _metadata(record), "raw_data": raw}
    return classify(Class.BASE, "Unreadable") | event


def _metadata(record: Record) -> Event:
    """The id is the record's seal, so it is the same however often and by whatever way the record is exported."""
    uid = Position.of(record).seal or f"{record.get('instance')}-{record['seq']}"
    return {"version": VERSION, "product": _PRODUCT, "profiles": _PROFILES, "uid": uid, "event_code": record["event"]}


def _present(**fields: Any) -> Event:
    return {name: value for name, value in fields.items() if value is not None and value != ""}


@lru_cache(maxsize=4096)
def _as_address(text: str | None) -> str | None:
    try:
        return str(ip_address((text or "").strip("[]").partition("%")[0]))
    except ValueError:
        return None
