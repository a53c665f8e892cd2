"""The lists in a token are bounded, since each goes whole into the store and into one record."""


def test_a_token_with_too_many_scopes_or_rules_is_refused(start):
    proxy, names = start(), [f"agent-{number}" for number in range(1001)]
    admin = proxy.call("admins", name="wide", scopes=[f"read:{name}" for name in names])
    token = proxy.call("tokens", agent="a", principal="someone", rules=names)
    assert [(reply.status_code, "1000" in reply.text) for reply in (admin, token)] == [(400, True)] * 2
