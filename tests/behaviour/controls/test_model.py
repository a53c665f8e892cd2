"""Admin actions, hostile values, store faults, restarts and restores in any order, on a real proxy, beside a model.

The model has two views. `saved` is what the acknowledged actions have closed, and must hold across any restart.
`in_force` adds what was closed while the store failed, and must hold until the next restart.
"""

import copy
import json
import shutil
import signal
import tempfile
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from pathlib import Path

import httpx
import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from egressgate.proxy.common.state import StateDir
from egressgate.proxy.server.backup import back_up
from tests.lab import hostile, wire
from tests.lab.process import raw
from tests.lab.stores import Redis, Wire
from tests.lab.waiting import PATIENCE, eventually

pytestmark = pytest.mark.slow

AGENTS = st.sampled_from(["a", "b"])
NUMBERS = st.sampled_from(hostile.NUMBERS)
HALTS = st.tuples(st.sampled_from(["a", "b", "*"]), st.sampled_from([None, ".test"]))


@dataclass
class Closed:
    halts: set = field(default_factory=set)
    tokens: set = field(default_factory=set)
    admins: set = field(default_factory=set)
    taints: set = field(default_factory=set)


class Controls(RuleBasedStateMachine):
    def __init__(self, prepare, origin, model, shared):
        super().__init__()
        self.cleanup, self.origin, self.model, self.shared = ExitStack(), origin, model, shared
        self.http = self.cleanup.enter_context(httpx.Client(trust_env=False, verify=False, timeout=PATIENCE))
        if shared:
            folder = Path(self.cleanup.enter_context(tempfile.TemporaryDirectory()))
            self.network = self.cleanup.enter_context(closing(Wire(self.cleanup.enter_context(closing(Redis(folder))))))
        self.proxy = prepare(**({"store": self.network.url} if shared else {})).start()
        self.cleanup.callback(self.proxy.stop, signal.SIGKILL)
        self.saved, self.in_force, self.in_doubt = Closed(), Closed(), Closed()
        self.logins, self.admins, self.approved = {}, {}, set()
        self.is_broken, self.backup, self.at_backup = False, self.proxy.folder / "backup", None

    def teardown(self):
        self.cleanup.close()

    def call(self, method, route, token=None, **body):
        url = f"http://127.0.0.1:{self.proxy.admin_port}/api/v1/{route}"
        return self.http.request(
            method, url, json=body, headers={"Authorization": f"Bearer {token or self.proxy.token}"}
        )

    def was_done(self, answer):
        assert answer.is_success != self.is_broken, answer.text
        return answer.is_success

    def closed(self, kind, names, answer):
        for view in (self.in_force, self.in_doubt, *([self.saved] if answer.is_success else [])):
            getattr(view, kind).update(names)

    @initialize()
    def begin(self):
        self.issue("a")
        self.issue("b")
        self.add_admin()
        self.back_up()

    @rule(agent=AGENTS)
    def issue(self, agent):
        if self.was_done(answer := self.call("POST", "tokens", agent=agent, principal="someone")):
            self.logins[wire.basic(agent, answer.json()["token"])] = agent

    @rule(agent=AGENTS, release=st.booleans())
    def revoke(self, agent, release):
        theirs = [login for login, owner in self.logins.items() if owner == agent]
        self.closed("tokens", theirs, self.call("POST", "tokens/revoke", agent=agent, release=release))

    @rule(halt=HALTS)
    def halt(self, halt):
        self.was_done(answer := self.call("POST", "halts", agent=halt[0], host=halt[1]))
        self.closed("halts", [halt], answer)

    @precondition(lambda self: self.in_force.halts)
    @rule(data=st.data())
    def lift(self, data):
        halt = data.draw(st.sampled_from(sorted(self.in_force.halts, key=str)))
        if self.was_done(self.call("POST", "halts/lift", agent=halt[0], host=halt[1])):
            for view in (self.saved, self.in_force, self.in_doubt):
                view.halts.discard(halt)

    @rule(data=st.data())
    def read_something_private(self, data):
        """Only a read that was let through has to have tainted. One that was refused may have."""
        login = data.draw(st.sampled_from(list(self.logins)))
        self.in_doubt.taints.add(agent := self.logins[login])
        with suppress(ConnectionResetError):
            if self.proxy.connect(f"private.test:{self.origin.port}", login).status == 200:
                self.saved.taints.add(agent)
                self.in_force.taints.add(agent)

    @precondition(lambda self: self.in_doubt.taints and not self.is_broken)
    @rule(data=st.data())
    def clear_a_taint(self, data):
        agent = data.draw(st.sampled_from(sorted(self.in_doubt.taints)))
        assert self.call("POST", "taints/clear", agent=agent).is_success
        for view in (self.saved, self.in_force, self.in_doubt):
            view.taints.discard(agent)

    @rule()
    def add_admin(self):
        name = f"admin-{len(self.admins)}"
        if self.was_done(answer := self.call("POST", "admins", name=name, scopes=["read"])):
            self.admins[name] = answer.json()["token"]

    @rule(data=st.data())
    def remove_admin(self, data):
        name = data.draw(st.sampled_from(sorted(self.admins)))
        self.closed("admins", [name], self.call("DELETE", f"admins/{name}"))

    @rule(agent=AGENTS, answer=st.sampled_from(["approve", "deny"]))
    def ask(self, agent, answer):
        """Approvals are for a long time, so the model knows of each agent whether it has one."""
        logins = [each for each, owner in self.logins.items() if owner == agent and self.surely_passes(each)]
        if not logins or (self.shared and self.is_broken):
            return
        with self.proxy.dial() as sock:
            sock.sendall(wire.request(f"held.test:{self.origin.port}", None, "CONNECT", logins[0]))
            if agent not in self.approved:
                (entry,) = eventually(lambda: self.call("GET", "approvals").json()["approvals"])
                route = f"approvals/{entry['id']}"
                if answer == "approve" and self.was_done(self.call("POST", f"{route}/approve", seconds=3600)):
                    self.approved.add(agent)
                else:
                    self.call("POST", f"{route}/deny")
            assert (wire.read_reply(sock).status == 200) == (agent in self.approved)

    @rule(count=NUMBERS, usage=st.none() | NUMBERS, data=st.data())
    def ask_a_model(self, count, usage, data):
        login = data.draw(st.sampled_from(list(self.logins)))
        with suppress(ConnectionResetError):
            assert hostile.ask_model(self.proxy, self.model, count, login, usage=usage).status != 500

    @rule(
        field=st.sampled_from(["ttl", "principal", "container"]), value=st.sampled_from(hostile.NUMBERS + hostile.TEXTS)
    )
    def issue_with_a_hostile_value(self, field, value):
        body = json.dumps({"agent": "c", "principal": "someone", field: "HERE"}).replace('"HERE"', value)
        url = f"http://127.0.0.1:{self.proxy.admin_port}/api/v1/tokens"
        answer = self.http.post(url, content=body, headers={"Authorization": f"Bearer {self.proxy.token}"})
        assert answer.status_code != 500

    @rule()
    def break_or_mend_the_store(self):
        self.is_broken = not self.is_broken
        if self.shared:
            self.network.is_cut = self.is_broken
        elif self.is_broken:  # SQLite cannot make its journal where a link to nowhere stands.
            eventually(self.block_the_journal)
        else:
            self.journal.unlink()
        if not self.is_broken:
            assert self.call("POST", "tokens/revoke", agent="nobody").is_success  # This waits for a save.

    @property
    def journal(self):
        return self.proxy.state / "store.sqlite-journal"

    def block_the_journal(self):
        try:
            self.journal.symlink_to("/nowhere/journal")
        except FileExistsError:
            return False
        return True

    @rule()
    def back_up(self):
        if not (self.shared or self.is_broken):
            shutil.rmtree(self.backup, ignore_errors=True)
            back_up(StateDir(self.proxy.state), self.backup)
            self.at_backup = copy.deepcopy((self.saved, self.in_doubt, self.logins, self.admins, self.approved))

    @rule(how=st.sampled_from([signal.SIGKILL, signal.SIGTERM]), from_a_backup=st.booleans())
    def restart(self, how, from_a_backup):
        self.proxy.stop(how)
        if self.shared:
            self.network.is_cut = False
        elif self.is_broken:
            self.journal.unlink()
        if from_a_backup and self.backup.exists():
            self.restore()
        self.proxy.start()
        self.is_broken, self.in_force = False, copy.deepcopy(self.saved)

    def restore(self):
        """What was opened after the backup is closed again, and what was closed stays so."""
        assert self.proxy.cli("restore", self.backup).returncode == 0
        saved, in_doubt, logins, admins, approved = self.at_backup
        self.saved.halts |= saved.halts
        self.in_doubt.halts |= in_doubt.halts
        self.saved.taints |= saved.taints
        self.in_doubt.taints |= in_doubt.taints
        self.approved &= approved
        for view in (self.saved, self.in_doubt):
            view.tokens |= self.logins.keys() - logins.keys()
            view.admins |= self.admins.keys() - admins.keys()

    def is_closed(self, view, login):
        if login is None or login in view.tokens or self.logins[login] in view.taints:  # A taint needs identity.
            return True
        return any(agent in ("*", self.logins[login]) for agent, _ in view.halts)

    def surely_passes(self, login):
        return not self.is_closed(self.in_doubt, login) and not (self.shared and self.is_broken and login)

    @invariant()
    def traffic_is_no_more_open_than_was_acknowledged_and_no_less(self):
        for login in (None, *self.logins):
            try:
                headers, source = ([login], "127.0.0.1") if login else ([], "127.0.0.3")  # No agent uses the second.
                passes = self.proxy.connect(f"open.test:{self.origin.port}", *headers, source=source).status == 200
            except ConnectionResetError:  # It was let in just as the store was found to be lost.
                passes = False
            assert not (passes and self.is_closed(self.in_force, login))
            assert passes or not self.surely_passes(login)

    @invariant()
    def the_metrics_can_be_read_and_a_working_store_is_ready(self):
        url = f"http://127.0.0.1:{self.proxy.admin_port}"
        assert self.http.get(f"{url}/metrics").is_success
        assert self.is_broken or self.http.get(f"{url}/readyz").is_success

    @invariant()
    def the_admin_tokens_are_no_more_open_and_no_less(self):
        for name, token in self.admins.items():
            works = self.call("GET", "whoami", token).is_success
            assert not (works and name in self.in_force.admins)
            assert works or name in self.in_doubt.admins


@pytest.mark.timeout(600)
@pytest.mark.parametrize("store", ["sqlite", "redis"])
def test_traffic_is_never_more_open_than_what_was_acknowledged(prepare, allow, origin, web, store):
    model = web(handler=hostile.Reporting)
    allow += (hostile.model_rule(model), raw("private.test", origin, taint="private"))

    def machine():
        return Controls(lambda **settings: prepare(allow, **settings), origin, model, store == "redis")

    run_state_machine_as_test(
        machine,
        settings=settings(
            max_examples=6, stateful_step_count=30, phases=[Phase.generate], suppress_health_check=list(HealthCheck)
        ),
    )
