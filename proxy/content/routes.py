"""What a request's path may mean to an origin, for the readers that tell one route from another."""

from egressgate.proxy.content.errors import Unreadable
from egressgate.proxy.policy.request_rules import Ambiguous, HttpRequest, Readings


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
