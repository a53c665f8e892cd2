"""What a release wrote, or read, opens whole and means the same."""

import json
import shutil
from contextlib import closing

import pytest
import trustme
from redis import Redis

from egressgate import load_policy
from tests.behaviour.compatibility.scenario import BOUND_ADDRESS, Upstream, configure, derived, fetch
from tests.lab import wire
from tests.lab.process import egressgate

EVENTS = {"decision", "close", "approval", "token", "halt", "dns", "firewall", "policy"}


@pytest.fixture
def upstream(cleanup):
    return cleanup.enter_context(closing(Upstream()))


@pytest.fixture
def proxy(prepare, release, upstream):
    return configure(prepare(approval_timeout="1s"), release, upstream)


def write_private(path, data):
    path.touch(0o600)
    path.write_bytes(data)
    return path


def restore_redis(url, content):
    with Redis.from_url(url) as client:
        writers = {"string": client.set, "zset": client.zadd, "hash": lambda name, it: client.hset(name, mapping=it)}
        for name, entry in content.items():
            for kind, value in entry.items():
                writers[kind](name, value)


@pytest.mark.parametrize("store", ["sqlite-as-left", "sqlite-checkpointed", "redis"])
def test_all_that_the_store_held_is_in_force_and_stays_so_after_a_restart(request, release, proxy, store):
    if store == "redis":
        proxy.settings["store"] = request.getfixturevalue("redis").url
        restore_redis(proxy.settings["store"], json.loads((release / "redis.json").read_text()))
    else:
        shutil.copytree(release / store, proxy.state, dirs_exist_ok=True)
    expected = {
        ("ci-1", "agents.test"): "allowed",
        ("ci-1", "deploy.test"): "allowed",
        ("ci-1", "counted.test"): "request_limit",
        ("ci-1", "metered.test"): "upload_limit",
        ("ci-narrow", "open.test"): "allowed",
        ("ci-narrow", "agents.test"): "out_of_scope",
        ("ci-revoked", "open.test"): "bad_token",
        ("ci-halted", "open.test"): "halted",
        ("ci-1", "a.halted.test"): "default_deny" if release.name == "0.1.0" else "halted",
    }
    if has_taints := release.name not in ("0.1.0", "0.2.0"):
        expected["ci-one-host", "agents.test"] = "out_of_scope"

    def outcome(agent, host):
        reply = proxy.connect(f"{host}:443", wire.basic(agent, f"egt_{derived(agent)}"))
        return "allowed" if reply.status == 200 else reply.json["reason"]

    for _ in range(2):
        proxy.start()
        assert {case: outcome(*case) for case in expected} == expected
        assert proxy.connect("agents.test:443", source=BOUND_ADDRESS).status == (403 if store == "redis" else 200)
        taints = proxy.call("taints", method="GET").json()["taints"]
        assert [(each["agent"], each["name"]) for each in taints] == [("ci-tainted", "private")] * has_taints
        reader, removed = (proxy.admin("/api/v1/whoami", f"ega_{derived(name)}") for name in ("reader", "removed"))
        assert (reader.json()["scopes"], removed.status_code) == (["read", "approve", "issue:ci-*"], 401)
        proxy.stop()


def test_the_secrets_the_ca_and_the_admin_token_of_a_state_folder_are_used(proxy, upstream):
    """No commit may hold a key, so this one is made now, in the released form: an EC key and its certificate."""
    ca = trustme.CA(key_type=trustme.KeyType.ECDSA)
    write_private(proxy.state / "ca.key", ca.private_key_pem.bytes() + ca.cert_pem.bytes())
    write_private(proxy.state / "admin-token", f"{derived('admin')}\n".encode())
    proxy.start()
    assert proxy.ca.read_bytes() == ca.cert_pem.bytes()
    assert proxy.admin("/api/v1/admins", derived("admin")).status_code == 200
    sent = {"env": "Authorization: Bearer apple", "file": "X-Api-Key: banana", "command": "Authorization: Token cherry"}
    for name, header in sent.items():
        assert (fetch(proxy, f"{name}.test").status, header in upstream.heads[-1].splitlines()) == (204, True)
    assert (fetch(proxy, "elsewhere.test").outcome, len(upstream.heads)) == ((403, "secret_unavailable"), 3)


@pytest.mark.parametrize("log", ["audit", "audit-keyed"])
def test_a_rotated_log_is_read_whole_and_its_chain_goes_on(release, proxy, log):
    shutil.copytree(release / log, proxy.state, dirs_exist_ok=True)
    files, flags = [*sorted(proxy.state.glob("audit.jsonl.*")), proxy.log], []
    records = [json.loads(line) for file in files for line in file.read_text().splitlines()]
    if log == "audit-keyed":
        key = proxy.settings["audit_key_file"] = write_private(proxy.folder / "key", derived("audit key").encode())
        flags = ["--audit-key-file", key]
        assert records[0]["seq"] > 1
    else:
        assert {record["event"] for record in records} >= EVENTS

    def run(command, *flags):
        result = egressgate("audit", command, proxy.log, *flags, "--json", cwd=proxy.folder)
        assert (result.returncode, result.stderr) == (0, ""), result.stdout
        return [json.loads(line) for line in result.stdout.splitlines()]

    assert run("tail", "--lines=1000") == records
    assert [(each["records"], each["skipped"]) for each in run("report")] == [(len(records), 0)]
    proxy.start().stop()
    (verified,) = run("verify", *flags)
    assert (verified["first_seq"], verified["last_seq"] > records[-1]["seq"]) == (records[0]["seq"], True)


def test_each_policy_keeps_its_digest_and_its_decisions(release):
    files = sorted(release.glob("policies/*.yaml"))
    assert files
    for file in files:
        policy = load_policy(file)
        summary, *cases = map(json.loads, file.with_suffix(".jsonl").read_text().splitlines())
        assert summary.items() <= policy.to_dict().items(), file.name
        for case in cases:
            assert case["answer"].items() <= policy.explain(**case["question"]).to_dict().items(), (file.name, case)
