"""Running a rule's real filters in memory, and keeping each write apart as a peer would see it."""

from contextlib import suppress
from functools import cache
from types import SimpleNamespace

from egressgate.proxy.gate.bodies import BodyAllowance, BodyPool

from egressgate.proxy.content.secret_scan import compile_secrets, well_known
from egressgate.proxy.http.exchange import Exchange
from egressgate.proxy.http.filters.base import Wait
from egressgate.proxy.http.filters.chain import filters_for
from egressgate.proxy.http.messages import END, Headers, RequestHead, ResponseHead
from egressgate.proxy.policy.credentials import Credential, Secret
from egressgate.proxy.policy.decision import Decision, Reason
from egressgate.proxy.policy.destination import Destination
from egressgate.proxy.policy.refused import Refused
from egressgate.proxy.policy.scanning import Scan

TICK = object()
"""Among the parts, this stands for the end of the timers that are set."""
PAUSE = [TICK] * 3
LONG_PAUSE = [TICK] * 27


class Permit(SimpleNamespace):
    must_wait, bytes_up, bytes_down = False, 0, 0

    def charge(self, count):
        pass

    def refuse(self, reason, detail, retry_after=None):
        return Refused(Decision.refusal(reason, detail))

    def report_secret(self, kind):
        raise self.refuse(Reason.SECRET_DETECTED, kind)

    def report_redaction(self, kinds):
        pass

    async def refresh_secret_shapes(self):
        pass


class _Bodies(BodyAllowance):
    """It reads at once what a proxy would read in a thread."""

    async def run(self, function):
        return function()

    async def pause(self):
        pass


@cache
def _compiled(secret):
    return compile_secrets([secret])


class Filtered:
    """One exchange under a rule with a credential, or with a scan that knows the secret."""

    def __init__(self, secret, *, scans=False, redacts=False, host="allowed.test"):
        credentials = () if scans else (Credential("key"),)
        scan = Scan(redacts=redacts) if scans else None
        rule = SimpleNamespace(limits=None, content=None, scan=scan, credentials=credentials, signs_for=())
        permit = Permit(
            decision=SimpleNamespace(matched=rule, rule="the-rule"),
            destination=Destination(host, 443),
            secrets={"key": Secret(secret)},
            secret_shapes=(_compiled(secret), well_known()) if scans else (),
            bodies=_Bodies(BodyPool(2**22, 2**26), "client"),
        )
        self._exchange = Exchange(1, None)
        self._exchange.use(filters_for(permit, secure=True, has_body=True, first=None, last_hop=None))

    def request(self, *parts):
        return _writes(self._exchange.upward, parts)

    def response(self, *parts):
        return _writes(self._exchange.downward, parts)


def _writes(pipeline, parts):
    """Return, for each part that goes in, the parts that come out, with "wait" wherever a write ends early."""
    writes = []
    for part in parts:
        writes.append(results := [])
        if part is not TICK:
            pipeline.add(part)
        elif pipeline.timers:
            pipeline.call_back(*pipeline.timers.pop())
        try:
            while not results or results[-1] == "wait":
                pipeline.waiting, count = False, len(results)
                results += [_waited(each) if isinstance(each, Wait) else each for each in pipeline.run()]
                if len(results) == count:
                    break
        except Refused as refused:
            results.append(refused.decision.reason)
            break
    return writes


def _waited(wait):
    with suppress(StopIteration):
        wait.until().send(None)
    return "wait"


def body_of(writes):
    return b"".join(part for write in writes for part in write if isinstance(part, bytes))


def asking(secret, method="GET", target="/", **headers):
    """Return an exchange whose request has gone, and the head that the origin got."""
    filtered = Filtered(secret)
    head = RequestHead(method, target, _headers(headers), 0, False)
    return filtered, next(part for write in filtered.request(head, END) for part in write)


def upload_head(length=None, **headers):
    return RequestHead("POST", "/", _headers(headers), length, True)


def response_head(status=200, length=None, **headers):
    return ResponseHead(status, _headers(headers), length)


def _headers(named):
    return Headers([(name.replace("_", "-"), value) for name, value in named.items()])


def cut(data, size):
    return [data[at : at + size] for at in range(0, len(data), size)]


def rpc_message(data, flags=0):
    return bytes([flags]) + len(data).to_bytes(4) + data


def frame(data, opcode=1, final=True):
    length = bytes([len(data)]) if len(data) < 126 else b"\x7e" + len(data).to_bytes(2)
    return bytes([0x80 * final | opcode]) + length + data
