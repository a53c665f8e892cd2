"""Asking a person what to allow: when an interactive run has ended, and in `approvals watch`.

A question is never put on a terminal that a live sandbox can write to, since the sandbox could draw another over it.
"""

import signal
import time
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice
from typing import Any
from urllib.parse import quote

from egressgate.cli import options, terminal
from egressgate.cli.output import say
from egressgate.netpolicy.admin_client import AdminClient, NoAnswer
from egressgate.netpolicy.docker.deployment import Deployment
from egressgate.netpolicy.sandbox.refusals import Refusal
from egressgate.proxy.common.errors import EgressError, SetupError
from egressgate.proxy.policy.destination import join_authority
from egressgate.proxy.policy.ecosystems import Ecosystem
from egressgate.proxy.policy.suggestion import allow_command
from egressgate.proxy.server.settings import Settings

type PendingEntry = dict[str, Any]

ONCE, HOUR, READ_ONLY, ALWAYS, YES, NO = "once", "hour", "read-only", "always", "yes", "no"
_MOST_OFFERS = 5
_TIME_TO_ANSWER = 60
"""After this many seconds an offer lapses, so that a run that nobody watches still ends."""
_POLL_SECONDS = 0.5


def offer(refusals: Sequence[Refusal], settings: Settings, agent: str, writable: Sequence[str] = ()) -> None:
    """Offer to allow the first few of these hosts. Call this only once the sandbox has been removed."""
    teams = {join_authority(each.host, each.port or 443): each.team for each in refusals if not each.packages}
    indexes = {(each.packages, each.index): each for each in refusals if each.packages}
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with suppress(KeyboardInterrupt, terminal.NoReply, EgressError):
        for refusal in indexes.values():
            _offer_packages(refusal, settings, writable)
        policy = settings.load_policy()  # The user may have given some of them a rule during the run.
        unlisted = (target for target in teams if not policy.explain(target, time.time(), agent=agent).rule)
        for target in islice(unlisted, _MOST_OFFERS):
            answer = terminal.ask(f"Allow {target} from now on?", (READ_ONLY, ALWAYS, NO), NO, _TIME_TO_ANSWER)
            if answer != NO:
                try:
                    _add_rule(settings, target, answer, teams[target])
                except EgressError as error:
                    _say_error(error)


def _offer_packages(refusal: Refusal, settings: Settings, writable: Sequence[str]) -> None:
    from egressgate.cli.allow import allow_packages  # The policy's loader would slow `halt` and `token`.

    question = f"Allow installing {refusal.packages} packages from {refusal.index or 'your own index'} from now on?"
    if terminal.ask(question, (YES, NO), NO, _TIME_TO_ANSWER) == YES:
        try:
            allow_packages(
                settings, Ecosystem(str(refusal.packages)), refusal.index, team=refusal.team, writable=writable
            )
        except EgressError as error:
            _say_error(error)


def _add_rule(settings: Settings, target: str, answer: str, team: str | None) -> None:
    from egressgate.cli.allow import allow_host  # The policy's loader would slow `halt` and `token`.
    from egressgate.review import host_addition

    allow_host(settings, host_addition.Wish(target, [host_addition.READ_ONLY] * (answer == READ_ONLY)), team)


def _say_error(error: EgressError) -> None:
    for line in str(error).splitlines():
        say((line, "yellow"))


@options.takes(options.proxy)
def watch(deployment: Deployment) -> None:
    """Answer requests as they come: once, for an hour, read-only, always, or no. Run it in a terminal of its own."""
    if not terminal.has_person():
        raise SetupError("`approvals watch` asks at a terminal. In a script, use `approvals list` and `approve`.")
    with suppress(KeyboardInterrupt, terminal.NoReply):
        _Watcher(deployment).run()


class _Watcher:
    def __init__(self, deployment: Deployment) -> None:
        self._deployment = deployment
        self._settled: set[str] = set()
        """Entries that a new rule has answered. The proxy lists them until they expire."""

    def run(self) -> None:
        said = None
        while True:
            _require_own_terminal()
            try:
                entries, state = self._entries(), "Watching for requests. Ctrl-C ends this."
            except NoAnswer:
                entries, state = [], "No proxy answers. Waiting for one. Ctrl-C ends this."
            if state != said:
                say((said := state, "dim"))
            if entry := next((each for each in entries if each["id"] not in self._settled), None):
                self._ask(entry)
            else:
                time.sleep(_POLL_SECONDS)

    @property
    def _api(self) -> AdminClient:
        """Find the proxy afresh, because one that a run starts has another port each time."""
        deployment = self._deployment
        # To look at the state folder's lock before a proxy has announced itself could keep that from taking it.
        api = deployment.own_admin() if deployment.given_admin or deployment.state.runtime_info() else None
        if api is None:
            raise NoAnswer("The proxy has ended.")
        return api

    def _entries(self) -> list[PendingEntry]:
        entries: list[PendingEntry] = self._api.get("approvals")["approvals"]
        self._settled &= {each["id"] for each in entries}
        return entries

    def _ask(self, entry: PendingEntry) -> None:
        # A rule that wants approvals is its author's choice. Only a host that has no rule can be given one here.
        takes_a_rule = not entry["rule"] and allow_command(entry["host"], entry["port"])
        scope = entry["default_scope"] if entry["rule"] else "destination"
        print("\a")
        say((entry["agent"], "bold"), " asks for ", (describe(entry), "bold"))
        if entry["purpose"]:
            say(f"  The rule's purpose: {entry['purpose']}")
        if entry["scopes"]:
            say((f"  An hour covers {entry['scopes'][scope]}.", "dim"))
        lasting = () if not entry["scopes"] else (HOUR, READ_ONLY, ALWAYS) if takes_a_rule else (HOUR,)
        answer = terminal.ask("Allow it?", (ONCE, *lasting, NO))
        _require_own_terminal()
        try:
            if answer in (READ_ONLY, ALWAYS):
                self._settle(entry, answer)
            elif answer == NO:
                say_denied(self._api.call("POST", route(entry["id"], "deny")))
            else:
                asked = {"seconds": 3600, "scope": scope} if answer == HOUR else {}
                say_approved(self._api.call("POST", route(entry["id"], "approve"), asked), "1h" if asked else None)
        except EgressError as error:
            _say_error(error)

    def _settle(self, entry: PendingEntry, answer: str) -> None:
        """Add a rule. When the proxy loads it, it judges the waiting requests again."""
        self._await_same_policy()
        _add_rule(self._deployment.settings, join_authority(entry["host"], entry["port"]), answer, entry["team"])
        self._await_same_policy()
        same = ("host", "port", "rule", "team")
        self._settled |= {each["id"] for each in self._entries() if all(each[key] == entry[key] for key in same)}

    def _await_same_policy(self) -> None:
        from egressgate.cli.acceptance import await_in_force  # Only a new rule needs the policy's loader.

        await_in_force(self._deployment, self._deployment.settings.load_policy(strict=True))


def _require_own_terminal() -> None:
    if terminal.is_occupied():
        raise SetupError("A sandbox is using this terminal, and could fake a question. Use another terminal.")


def route(id: str, action: str) -> str:
    return f"approvals/{quote(id, safe='')}/{action}"


def describe(entry: PendingEntry) -> str:
    where = join_authority(entry["host"], entry["port"]) + entry.get("path", "")
    warnings = (f"[overridden by {header}]" for header in entry.get("overrides", ()))
    taints = (f"[tainted: {each}]" for each in entry.get("taints", ()))
    calls = [f"{call['tool']}({call['json']})" for call in entry.get("arguments", ())]
    return " ".join(filter(None, (entry.get("method"), where, *warnings, entry.get("operation"), *calls, *taints)))


def say_approved(entry: PendingEntry, duration: str | None) -> None:
    what = f"{entry['scopes'][entry['scope']]}, for {duration}" if duration else f"{describe(entry)} once"
    say(("Approved ", "green"), f"{entry['agent']}: {what}.")


def say_denied(entry: PendingEntry) -> None:
    say(("Denied ", "red"), f"{entry['agent']}: {describe(entry)}.")
