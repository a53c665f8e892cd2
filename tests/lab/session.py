"""Driving the HTTP layer in memory, with a gate that admits everything and origins that always answer the dial."""

from collections import defaultdict, deque

from egressgate.proxy.http.session import Session

from egressgate.proxy.http import events
from egressgate.proxy.policy.decision import Decision, Reason


class Driver:
    def __init__(self, client, filters=list):
        self.session, self._filters = Session(client), filters
        self.sent, self.closed = defaultdict(bytes), set()
        self.admitted, self.waits, self.timers, self.faults = [], [], [], []
        self.reading = defaultdict(lambda: True)

    def receive(self, peer, data, size=None):
        for start in range(0, len(data), size or len(data) or 1):
            self.tell(events.DataReceived(peer, data[start : start + (size or len(data))]))

    def tell(self, event):
        queue = deque([event])
        while queue and events.CLIENT not in self.closed:
            for command in self.session.handle(queue.popleft()):
                queue.extend(self._carry_out(command))

    def end_timers(self):
        timers, self.timers = self.timers, []
        for ended in timers:
            self.tell(ended)

    def _carry_out(self, command):
        match command:
            case events.Send(peer, data):
                self.sent[peer] += data
            case events.Close(peer):
                self.closed.add(peer)
            case events.SetReading(peer, reading):
                self.reading[peer] = reading
            case events.Admit(exchange):
                self.admitted.append(exchange)
                yield events.Admitted(exchange, self._filters(), None)
            case events.OpenOrigin(peer):
                yield events.OriginOpened(peer, False)
            case events.Await():
                self.waits.append(command)
            case events.StartTimer(ended):
                self.timers.append(ended)
            case events.ReportClient(error):
                self.faults.append(error)
                yield events.Rejected(Decision.refusal(Reason.MALFORMED, ""))
            case events.ReportOrigin(exchange):
                self.faults.append(exchange)
                yield events.Denied(exchange, Decision.refusal(Reason.ORIGIN_ERROR, ""))
