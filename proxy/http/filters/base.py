"""The interface of a filter. One instance sees one exchange, in whichever versions of HTTP it is carried.

`request` is awaited before the origin sees anything of the request, and `response` before the client sees anything of
the response. So a filter can:

- change the message in place;
- read its body, or the start of it, and put in its place a body that gives the same or something else;
- wrap its body in a generator, to see or change each piece as it passes. An empty piece is a tick, and is passed on;
- refuse, by raising `Unreadable` or what `permit.refuse` returns, or answer by raising a `Reply`.

Whatever it holds, it first takes from `permit.account`.
"""

from egressgate.proxy.gate.request_permit import RequestPermit
from egressgate.proxy.http.dialects import Wording
from egressgate.proxy.http.messages import Request, Response
from egressgate.proxy.policy.decision import Decision, Reason


class Filter:
    def __init__(self, permit: RequestPermit) -> None:
        self.permit = permit

    async def request(self, request: Request) -> None:
        pass

    async def response(self, response: Response) -> None:
        """This is called for interim responses too."""

    def wording(self, decision: Decision) -> Wording | None:
        """Return a refusal's body, if what this filter has read lets it say more than the head alone does."""
        return None

    def abandoned(self, reason: Reason) -> None:
        """Hear that the exchange has ended before its response was whole."""
