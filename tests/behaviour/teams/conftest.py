import pytest

from tests.lab.origins import echo
from tests.lab.process import policy_text, raw


@pytest.fixture
def origin(tcp):
    return tcp(echo)


@pytest.fixture
def teams():
    return [
        {"name": name, "agents": agents, "file": f"{name}.yaml", "owner": f"#{name}", "resolves_to": ["127.0.0.0/8"]}
        for name, agents in (("ml", ["ml-*"]), ("web", ["web-*", "site"]))
    ]


@pytest.fixture
def prepared(prepare, origin, teams):
    """`shared.test` is for anyone, `held.test` needs an approval, and each team has a host named for it."""
    allow = [raw("shared.test", origin), raw("held.test", origin, approval="required")]
    proxy = prepare(text=policy_text(allow, teams=teams))
    for name in ("ml", "web"):
        (proxy.folder / f"{name}.yaml").write_text(policy_text([raw(f"{name}.test", origin, id="own")]))
    return proxy


@pytest.fixture
def proxy(prepared):
    return prepared.start()


@pytest.fixture
def outcome(origin):
    def outcome(proxy, host, *login):
        try:
            reply = proxy.connect(f"{host}:{origin.port}", *login)
        except ConnectionResetError:  # A reload revoked it after it was allowed, and before we had read the answer.
            return "cut"
        return "allowed" if reply.status == 200 else reply.json["reason"]

    return outcome
