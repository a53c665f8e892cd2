import json

import yaml

from egressgate.proxy.audit.attempts import Entries
from egressgate.proxy.audit.filter import RecordFilter
from egressgate.review.learn import learn
from tests.behaviour.review.conftest import NOW
from tests.lab import wire
from tests.lab.origins import server_context
from tests.lab.process import egressgate, policy_text


def drafted(path, policy, **options):
    draft = learn(Entries([path]).attempts(RecordFilter()), policy, NOW, **options)
    assert (yaml.safe_load(str(draft))["egress"]["allow"] or []) == [item.rule for item in draft.allow]
    return draft


def test_the_adoption_path(namespace, start, web, dns):
    public = "11.0.0.1"  # This namespace's own address; nothing here has a route to the real one.
    namespace(public)
    names = ("api.lab.test", "cdn.lab.test", "new.lab.test")
    secure, plain = web(host=public, port=443, tls=server_context(*names)), web(host=public, port=80)
    dns.answers = {name: [public] for name in names}
    proxy = start(text=policy_text(mode="report"))
    login = proxy.login("ci-1")

    def work():
        with proxy.tls("api.lab.test", 443, headers=[login]) as sock:
            moved = wire.ask(sock, wire.request("/redirect?to=cdn.lab.test", "api.lab.test")).headers["location"]
        with proxy.tls(moved, 443, headers=[login]) as sock:
            return wire.ask(sock, wire.request("/", moved)).body, proxy.get("api.lab.test", 80).body

    def cli(*words):
        return egressgate(*words, cwd=proxy.folder)

    assert work() == (b"hello", b"hello")
    draft = cli("learn", proxy.log).stdout
    assert '- {host: "api.lab.test", ports: [80, 443]}  # 2 attempts by ci-1, anonymous\n' in draft
    (proxy.folder / "learned.yaml").write_text(draft)
    (proxy.folder / "next.yaml").write_text(enforcing := policy_text(include=["learned.yaml"]))
    assert [cli("check", "next.yaml", *flags).returncode for flags in ([], ["--strict"])] == [0, 1]
    change = json.loads(cli("diff", "egress.yaml", "next.yaml", "--replay", proxy.log, "--json").stdout)
    assert (change["widens"], change["replay"]) == (False, {"attempts": 3, "changes": []})

    assert proxy.reload(enforcing)["mode"] == "enforce"
    assert work() == (b"hello", b"hello")
    assert [proxy.connect(target).status for target in ("new.lab.test:443", "cdn.lab.test:80")] == [403, 403]
    assert (secure.connections, plain.connections, "new.lab.test" in dns.names) == (4, 2, False)
    assert "api.lab.test" not in cli("learn", proxy.log).stdout


def test_what_looks_risky_or_needs_no_new_rule_is_set_aside(policy, log):
    asides = {
        "pastebin.com": "pastes",
        "11.0.0.1": "bare address",
        "a" * 50 + ".evil.test": "carrying data",
        "xn--80ak6aa92e.test": "international",
        "denied.test": "a deny",
        "169.254.169.254": "metadata",
        "theirs.test": "other agents",
    }
    records = [{"host": host} for host in (*asides, "ok.test", "known.test")]
    records += [{"host": "mail.test", "port": 25}, {"host": "x\\n", "reason": "malformed"}]
    records += [{"host": "in.test", "reason": "private_address", "address": "10.0.0.1"}]
    records += [{"host": f"n{number}.flood.test"} for number in range(30)]
    current = policy(["known.test", {"host": "theirs.test", "agents": "ci"}], ["denied.test"])
    draft = drafted(log(*records), current)
    assert [item.rule for item in draft.allow] == [{"host": "ok.test", "port": 443}]
    found = {aside.what.split()[0]: aside for aside in draft.asides}
    assert [host for host, why in (asides | {"mail.test": "port 25"}).items() if why not in found[host].why] == []
    assert (found["in.test"].rule["resolves_to"], found["169.254.169.254"].rule) == (["10.0.0.1"], None)
    assert len(found) == len(asides) + 32


def test_a_wildcard_is_made_only_when_asked_and_never_where_anyone_can_rent(policy, log):
    parents = ("cdn.lab.test", "github.io", "test")
    path = log(*({"host": f"{name}.{parent}", "agent": name} for parent in parents for name in "abc"))
    assert "*" not in str(drafted(path, policy()))
    rules = [item.rule for item in drafted(path, policy(), wildcards=3, per_agent=True).allow]
    assert (len(rules), rules[-1]) == (7, {"host": "*.cdn.lab.test", "port": 443, "agents": ["a", "b", "c"]})


def test_it_is_as_narrow_as_the_log_can_show(policy, log):
    query = {"event": "dns", "reason": "direct_dns", "cause": "default_deny", "port": None, "method": None}
    records = [query | {"host": "a.test"}, query | {"host": "b.test"}, {"host": "b.test", "port": 22}]
    records += [
        {"host": "c.test", "port": 8080, "method": "GET"},
        {"host": "d.test", "verdict": "allow", "reason": "approved"},
    ]
    draft = drafted(log(*records), policy())
    assert [item.rule for item in draft.allow] == [
        {"host": "b.test", "port": 22},
        {"host": "a.test", "port": 443},
        {"host": "c.test", "port": 8080, "protocol": "web"},
        {"host": "d.test", "port": 443},
    ]
    assert ["a guess" in item.comment for item in draft.allow] == [False, True, False, False]


def test_a_forged_log_cannot_write_rules(policy, log):
    sly = "x\n    - evil.test #\u2028    - evil.test"
    records = [
        {"host": "no", "agent": sly},
        {"host": sly},
        {"host": "b.test", "reason": "private_address", "address": sly},
    ]
    assert "evil" not in str(drafted(log(*records), policy(), per_agent=True))


def test_a_private_address_gets_a_new_rule_only_where_it_has_none(policy, log):
    private = {"reason": "private_address", "address": "10.0.0.1", "unlisted": ["10.0.0.1", "10.0.0.2"]}
    records = [private | {"host": "in.test"}, private | {"host": "in.test", "port": 22}]
    records += [{"host": "10.0.0.1", "reason": "private_address", "address": "10.0.0.1"}]
    changed, *new = drafted(log(*records), policy(["in.test"])).asides
    which, _, replacement = changed.why.partition(" with: ")
    assert (changed.rule, "replace rule in.test:443 at " in which) == (None, True)
    followed = policy([yaml.safe_load(replacement), *(aside.rule for aside in new)])
    for target in ("in.test:443", "in.test:22", "10.0.0.1:443"):
        assert followed.explain(target, NOW, private["unlisted"]).passes
