"""However long a team's file takes to read or to test, the top level and the other teams reload meanwhile."""

import pytest
import yaml

from egressgate.proxy.policy import rule_set
from egressgate.proxy.policy.load import sections
from egressgate.proxy.server.policy_reader import PolicyReader
from egressgate.proxy.server.settings import Settings
from egressgate.proxy.server.watched_files import WatchedFiles
from tests.behaviour.controls.test_stalls import rewriting
from tests.lab.process import Proxy, policy_text, raw
from tests.lab.waiting import eventually

# While the file `hold` exists, whatever mentions slow.test hangs. That stands for a file of any size.
HANGING = """
import os, time
from egressgate.proxy.policy import policy
from egressgate.proxy.policy.load import sections

def hanging(real):
    def call(*arguments, **options):
        while os.path.exists("hold") and any("slow.test" in each for each in arguments if isinstance(each, str)):
            open("hanging", "w").close()
            time.sleep(0.01)
        return real(*arguments, **options)
    return call

{0} = hanging({0})
"""


def edit_top_level(proxy, change):
    top = yaml.safe_load(proxy.policy.read_text())
    change(top["egress"])
    return proxy.reload(yaml.safe_dump(top))


def start_hanging(prepared, step, rules):
    proxy = Proxy(prepared.folder, prelude=HANGING.format(step), **prepared.settings)
    (proxy.folder / "ml.yaml").write_text(policy_text(rules))
    return proxy.start()


def hang(proxy, rules):
    (proxy.folder / "hold").touch()
    (proxy.folder / "ml.yaml").write_text(policy_text(rules, tests=[{"deny": "slow.test:443"}]))
    eventually((proxy.folder / "hanging").exists)


@pytest.mark.parametrize("step", ["sections.parse_document", "policy.Policy.explain"])
def test_a_deny_lands_while_a_teams_file_is_read_or_tested(prepared, origin, outcome, cleanup, step):
    proxy = start_hanging(prepared, step, [raw("old.test", origin)])
    cleanup.callback(proxy.stop)
    ml, web = proxy.login("ml-1"), proxy.login("web-1")
    hang(proxy, [raw(f"{name}.test", origin) for name in ("new", "shared")])
    edit_top_level(proxy, lambda top: top["deny_explicit"].append("shared.test"))
    (proxy.folder / "web.yaml").write_text("deny_explicit: [web.test]")
    eventually(lambda: outcome(proxy, "shared.test", ml) == outcome(proxy, "web.test", web) == "explicit_deny")
    assert [outcome(proxy, f"{name}.test", ml) for name in ("old", "new")] == ["allowed", "default_deny"]
    (proxy.folder / "hold").unlink()
    eventually(lambda: outcome(proxy, "new.test", ml) == "allowed")
    assert [outcome(proxy, f"{name}.test", ml) for name in ("old", "shared")] == ["default_deny", "explicit_deny"]
    assert proxy.records("team") == []


@pytest.mark.parametrize(("padding", "reason"), [(0, "default_deny"), (2000, "team_not_loaded")])
def test_a_withdrawn_grant_does_not_wait_for_the_file(prepared, origin, outcome, cleanup, padding, reason):
    rules = [raw("old.test", origin), *(f"h{number}.test" for number in range(padding))]
    proxy = start_hanging(prepared, "sections.parse_document", rules)
    cleanup.callback(proxy.stop)
    ml = proxy.login("ml-1")
    hang(proxy, [])
    edit_top_level(proxy, lambda top: top["teams"][0].pop("resolves_to"))
    eventually(lambda: outcome(proxy, "old.test", ml) == reason)
    (proxy.folder / "hold").unlink()
    eventually(lambda: outcome(proxy, "shared.test", ml) == "allowed")


def test_a_new_teams_file_that_never_rests_holds_up_no_deny(proxy, outcome):
    def change(top):
        top["teams"].append({"name": "new", "agents": ["new-*"], "file": "new.yaml"})
        top["deny_explicit"].append("shared.test")

    login = proxy.login("new-1")
    with rewriting(proxy.folder / "new.yaml", "allow: []", 0.01):
        edit_top_level(proxy, change)
        assert outcome(proxy, "shared.test", proxy.login("web-1")) == "explicit_deny"
    eventually(lambda: outcome(proxy, "shared.test", login) == "explicit_deny")


def test_a_top_level_deny_does_no_work_for_each_of_a_teams_rules(tmp_path, monkeypatch):
    teams = [{"name": "ml", "agents": ["ml-*"], "file": "ml.yaml"}]
    (main := tmp_path / "egress.yaml").write_text(policy_text(teams=teams))
    (tmp_path / "ml.yaml").write_text(policy_text([f"h{number}.test" for number in range(100)]))
    reader = PolicyReader(Settings(policy=main))
    WatchedFiles(2**20).load(reader.load, at_once=True)
    touched = []
    for module, name in ((sections, "read_allows"), (rule_set, "_for_digest")):
        real = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *given, real=real: touched.append(given) or real(*given))
    main.write_text(policy_text(deny=["h1.test"], teams=teams))  # This also moves the team's entry to another line.
    policy = WatchedFiles(2**20).load(reader.load, at_once=True)
    assert (len(policy.allows), len(policy.denies), len(touched)) == (100, 1, 1)
