"""Stopping an agent whose token was exchanged."""

from contextlib import closing

import yaml

from tests.behaviour.credentials.test_exchange import trade
from tests.lab import wire
from tests.lab.issuers import Platform
from tests.lab.origins import echo
from tests.lab.process import raw


def test_removing_an_entry_ends_its_tokens_at_once_and_for_good(start, tcp, tmp_path, cleanup):
    origin, platform = tcp(echo), cleanup.enter_context(closing(Platform()))
    entries = [platform.entry(), platform.entry(claims={"repository_owner_id": 66}, agent="docs-{repository_id}")]
    (file := tmp_path / "issuers.yaml").write_text(yaml.safe_dump({"issuers": entries}))
    proxy = start([raw("api.test", origin)], issuers=file)
    issued = [trade(proxy, platform.token(repository_owner_id=owner)).json() for owner in (65, 66)]
    logins = [wire.basic(each["agent"], each["token"]) for each in issued]
    kept, cut = (cleanup.enter_context(proxy.tunnel("api.test", origin.port, login)) for login in logins)
    file.write_text(yaml.safe_dump({"issuers": entries[:1]}))
    assert (wire.read_to_end(cut), wire.echoes(kept)) == (b"", True)
    proxy.stop()
    proxy.start()
    assert [proxy.connect(f"api.test:{origin.port}", login).status for login in logins] == [200, 407]


def test_an_agent_is_known_at_the_address_where_it_exchanged(start, tmp_path, cleanup):
    platform = cleanup.enter_context(closing(Platform()))
    (file := tmp_path / "issuers.yaml").write_text(yaml.safe_dump({"issuers": [platform.entry()]}))
    proxy = start(issuers=file)
    proxy.call("halts", agent=trade(proxy, platform.token()).json()["agent"])
    assert proxy.connect("api.test:443").outcome == (407, "identity_required")
