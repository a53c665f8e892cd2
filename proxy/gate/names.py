"""One name: the CONNECT target, the SNI and the Host of a request must agree."""

from egressgate.proxy.policy.decision import Decision, Reason
from egressgate.proxy.policy.destination import Destination, Malformed, parse_destination, parse_host, recordable_host


def check_sni(decision: Decision, destination: Destination, sni: str | None) -> Decision | None:
    """The refusal that this SNI earns, if any. An address needs none; a name needs its own."""
    if sni is None:
        if not isinstance(destination.host, str):
            return None
        detail = f"The TLS ClientHello names no server. It must name {destination.host}."
        return decision.overruled(Reason.NAME_MISMATCH, detail, presented="")
    try:
        if sni == destination.host:
            return None
        if sni.isascii() and parse_host(sni) == destination.host:
            return None
    except Malformed:
        pass
    return _mismatch(decision, "The TLS ClientHello", sni)


def check_authority(decision: Decision, destination: Destination, authority: str) -> Decision | None:
    """The refusal that this Host header or URL earns, if any. It may leave the port out."""
    try:
        # The origin gets the text as it is, and may not map an international name the way we do.
        if authority.isascii() and parse_destination(authority, destination.port) == destination:
            return None
    except Malformed:
        pass
    return _mismatch(decision, "The request", authority)


def _mismatch(decision: Decision, where: str, text: str) -> Decision:
    detail = f"{where} names another host or port than {decision.target}. Ask the proxy for the one that it names."
    return decision.overruled(Reason.NAME_MISMATCH, detail, presented=recordable_host(text))
