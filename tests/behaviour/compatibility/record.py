"""Record what a release stores, or the interface that the docs show.

Usage: `python -m tests.behaviour.compatibility.record CHECKOUT`, or `--interface` in place of the checkout.
"""

import json
import os
import shutil
import signal
import sqlite3
import sys
import tempfile
import time
from contextlib import closing
from datetime import UTC, datetime
from importlib import import_module
from itertools import product
from pathlib import Path

import redis

from tests.behaviour.compatibility import surface
from tests.behaviour.compatibility.scenario import INPUTS, RELEASES, Scenario, derived
from tests.lab.process import ROOT, Proxy
from tests.lab.stores import Redis

# The recorded proxy lives in the year 2100, so that its tokens, grants and budgets do not expire.
_PRELUDE = """
import hashlib, pathlib, secrets, sys, time
sys.path.insert(0, {root!r})
real_ns, real_hex = time.time_ns, secrets.token_hex
time.time_ns = lambda: real_ns() + {ahead}
time.time = lambda: time.time_ns() / 10**9
derived = lambda: hashlib.sha256(pathlib.Path("holder").read_bytes()).hexdigest()[:48]
secrets.token_hex = lambda size=None: derived() if size == 24 else real_hex(size)
"""
_NOW = datetime(2030, 1, 1, tzinfo=UTC).timestamp()
_TARGETS = """
    api.example api.example:80 api.example:25 a.api.example cdn.example a.b.cdn.example bad.cdn.example docs.example:80
    paste.docs.example xn--bcher-kva.example old.example new.example db.example:5432 mirror.example hub.example
    10.30.0.5 10.30.0.200 [2001:db8::1] other.example model.example git.example https://git.example/repos/acme/app
    wiki.example https://index.example/simple/left-pad/ https://index.example/simple/requests/
    https://git.example/repos/other https://git.example/repos/acme/%2e%2e/other a..example
"""
_QUESTIONS = [
    *({"target": target, "agent": agent} for target, agent in product(_TARGETS.split(), (None, "ci-1"))),
    *({"target": target, "agent": "ml-1"} for target in ("api.example", "hub.example")),
    {"target": "https://git.example/repos/acme/app", "agent": "ci-1", "method": "POST"},
    *(
        {"target": target, "agent": "ci-1", "operation": operation}
        for target, operation in (
            *(("https://git.example/acme/app", f"push:refs/heads/{name}") for name in ("main", "agent/fix")),
            *(("api.example", f"mutation:{name}") for name in ("createPullRequest", "mergePullRequest")),
            *(("hub.example", f"tool:{name}") for name in ("read_file", "deploy", "delete")),
            *(("model.example", f"model:{name}") for name in ("small-1", "large-1")),
        )
    ),
    *(
        {"target": target, "agent": "ci-1", "addresses": [address]}
        for target, address in product(("api.example", "db.example:5432"), ("10.20.0.1", "169.254.169.254", "0.0.0.0"))
    ),
]


def record_release(root, scratch):
    sys.path.insert(0, str(root))
    package = import_module("egressgate")
    assert Path(package.__file__).is_relative_to(root), f"{root} is not a checkout of egressgate"
    release = RELEASES / package.__version__
    if release.exists():
        sys.exit(f"{release} is already recorded, and a record never changes. Raise the version first.")
    draft = shutil.copytree(INPUTS, scratch / "release")
    _record_sqlite(root, scratch / "sqlite", draft)
    _record_redis(root, scratch / "redis", draft)
    for file in draft.glob("policies/*.yaml"):
        _record_decisions(package.load_policy(file), file.with_suffix(".jsonl"))
    shutil.copytree(draft, release)


def record_interface(scratch):
    scenario, lists = _play(ROOT, scratch, audit_keep=1000)
    lists |= {"outputs": scenario.command_outputs()} | surface.without_a_proxy(ROOT, INPUTS / "egress.yaml")
    lists = {name: set(map(str.strip, lines)) for name, lines in lists.items()}
    breaks = [line for name, lines in lists.items() for line in surface.broken(surface.recorded(name), lines)]
    if breaks and (left := surface.unannounced(breaks, (ROOT / "CHANGELOG.md").read_text())):
        sys.exit("\n".join(["Restore each of these, or name it in the newest release of CHANGELOG.md:", *left]))
    pages = [path.read_text() for path in (ROOT / "README.md", *ROOT.glob("docs/**/*.md"))]
    about_python = [page for page in pages if "from egressgate import" in page or "import egressgate\n" in page]
    for name, lines in lists.items():
        shown = set().union(*map(surface.shown_as_code, about_python if name == "python" else pages))
        (surface.SNAPSHOT / f"{name}.txt").write_text("\n".join([*surface.documented(lines, shown), ""]))


def _play(root, folder, **settings):
    proxy = Proxy(
        folder,
        prelude=_PRELUDE.format(root=str(root), ahead=4102444800 * 10**9 - time.time_ns()),
        hosts_file=os.devnull,
        **settings,
    )
    scenario = Scenario(proxy, root)
    try:
        lists = scenario.run()
    finally:
        proxy.stop(signal.SIGTERM)
    assert all(token.endswith(derived(holder)) for holder, token in scenario.tokens.items()), "a token is random"
    return scenario, lists


def _record_sqlite(root, folder, draft):
    folder.mkdir()
    scenario, _ = _play(root, folder, audit_keep=1000)
    _copy(scenario.proxy.state, "audit.jsonl*", draft / "audit")
    for name in ("sqlite-as-left", "sqlite-checkpointed"):
        _copy(scenario.proxy.state, "store.sqlite*", draft / name)
        (draft / name / "store.sqlite-shm").unlink(missing_ok=True)
    with closing(sqlite3.connect(draft / "sqlite-checkpointed/store.sqlite")) as database:
        database.execute("PRAGMA wal_checkpoint(TRUNCATE)")


def _record_redis(root, folder, draft):
    """This run's log has a key, and has lost its oldest files to retention."""
    folder.mkdir()
    (key := folder / "audit.key").write_text(derived("audit key"))
    with closing(Redis(folder)) as server, redis.Redis.from_url(server.url, decode_responses=True) as client:
        scenario, _ = _play(root, folder, store=server.url, audit_key_file=key, audit_keep=3)
        readers = {
            "string": client.get,
            "hash": client.hgetall,
            "zset": lambda name: dict(client.zrange(name, 0, -1, withscores=True)),
        }
        kinds = {name: client.type(name) for name in sorted(client.keys()) if client.ttl(name) < 0}
        content = {name: {kind: readers[kind](name)} for name, kind in kinds.items()}
    (draft / "redis.json").write_text(json.dumps(content, indent=1) + "\n")
    _copy(scenario.proxy.state, "audit.jsonl*", draft / "audit-keyed")


def _record_decisions(policy, file):
    lines = [policy.to_dict()]
    for question in _QUESTIONS:
        answer = policy.explain(now=_NOW, **question).to_dict()
        answer.pop("detail", None)  # Its wording may improve.
        lines.append({"question": {"now": _NOW, **question}, "answer": answer})
    file.write_text("".join(f"{json.dumps(line)}\n" for line in lines))


def _copy(folder, pattern, target):
    target.mkdir()
    for path in folder.glob(pattern):
        shutil.copyfile(path, target / path.name)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as scratch:
        if sys.argv[1] == "--interface":
            record_interface(Path(scratch))
        else:
            record_release(Path(sys.argv[1]).resolve(), Path(scratch))
