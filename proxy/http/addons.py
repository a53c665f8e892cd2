"""What other code may see of the HTTP path. Under `serve` there is none; under stock mitmproxy, a user's addons."""

import ssl
from collections.abc import Callable

from egressgate.proxy.gate.permit import Attempt
from egressgate.proxy.gate.request_permit import RequestPermit
from egressgate.proxy.http.filters.base import Filter
from egressgate.proxy.http.messages import Request
from egressgate.proxy.policy.destination import Destination


class Addons:
    """One instance sees one client's connection. This class stands for no addons."""

    async def client_hello(self, destination: Destination, records: bytes) -> None:
        pass

    async def client_handshake(self, outcome: ssl.SSLObject | ssl.SSLError) -> None:
        pass

    async def origin_handshake(self, permit: RequestPermit, outcome: ssl.SSLObject | ssl.SSLError) -> None:
        pass

    def filter_for(self, permit: RequestPermit, describe: Callable[[Request], Attempt]) -> Filter | None:
        """Return a filter that comes before all others. If it changes the request, the permit must reconsider."""
        return None
