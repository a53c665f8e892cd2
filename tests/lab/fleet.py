"""A seeded audit log of a fleet of agents, for the tests and the benchmark of searches.

The fleet runs jobs side by side. A job has an address and a token of its own, and uses a few of its team's hosts.
Half of the jobs run under a name that no other job has, as in CI.
"""

import random
from itertools import chain, count, islice

from egressgate.proxy.audit.chain import GENESIS, from_milliseconds, seal
from egressgate.proxy.audit.files import rotated_name

SHARED_HOSTS = ["packages.example", "git.corp.example", "api.model.example", "mcp.corp.example", "10.20.0.7"]
OPERATIONS = {
    "git.corp.example": ["fetch:acme/app", "push:refs/heads/agent/{job}", "push:refs/heads/a, push:refs/heads/b"],
    "api.model.example": ["model:small-1", "model:large-1"],
    "mcp.corp.example": ["tool:search", "tool:read_file", "tool:deploy"],
}
CREDENTIALS = {"git.corp.example": "git", "api.model.example": "model, gateway"}
ALLOWED = {"verdict": "allow", "reason": "allowed", "detail": "A rule allows it.", "purpose": "What the team needs"}


def records(total, start, end, seed=0, teams=50, connections=60, at_once=20):
    """Yield `total` records without seals, dated evenly between two Unix times. A job makes about `connections`."""
    dice, numbers = random.Random(seed), count()
    jobs = [iter(())] * at_once
    for seq in range(1, total + 1):
        while (fields := next(jobs[slot := int(dice.random() * at_once)], None)) is None:
            jobs[slot] = _job(dice, next(numbers), teams, connections)
        time = from_milliseconds(int(1000 * (start + (end - start) * seq / total)))
        yield {"v": 1, "instance": "proxy-1", "seq": seq, "time": time, **fields, "policy": "5d41402abc4b2a76"}


def write(log, records, per_file=200_000):
    """Write records as one chain, in rotated files. Return the records of the last file, with their seals."""
    records, prev, written = iter(records), GENESIS, []
    while batch := list(islice(records, per_file)):
        if written:
            log.rename(rotated_name(log, written[0]["seq"]))
        with log.open("wb") as file:
            for record in batch:
                record["prev"] = prev
                line, prev = seal(record, None)
                record["hash"] = prev
                file.write(line)
        written = batch
    return written


def _job(dice, job, teams, connections):
    team = f"team{int(teams * dice.random() ** 2)}"
    agent = f"{team}-ci-{job}" if job % 2 else f"{team}-bot-{dice.randrange(8)}"
    who = {"client": f"10.77.{job // 250 % 250}.{job % 250 + 2}", "agent": agent, "team": team}
    who |= {"principal": f"{team}-user{dice.randrange(6)}@corp.example", "token": f"{job:012x}"}
    if job % 20 == 7:
        who = {"client": who["client"], "agent": "anonymous", "principal": None}
    own_hosts = [f"svc{int(40 * dice.random() ** 3)}.{team}.example" for _ in range(3)]
    hosts = [*dice.sample(SHARED_HOSTS, 3), *own_hosts]
    lasting = range(dice.randrange(1, 2 * connections))
    reload = [{"event": "policy", "action": "loaded", "mode": "enforce", "allows": 900, "denies": 40}]
    traffic = chain.from_iterable(_connection(dice, job, who, dice.choice(hosts)) for _ in lasting)
    return chain(reload * (job % 100 == 0), traffic)


def _connection(dice, job, who, host):
    id, luck = f"{dice.getrandbits(128):032x}", dice.random()
    rule = host if host in SHARED_HOSTS else f"{who.get('team', 'all')}/{host}"
    about = {"host": host, "port": 443, "rule": rule, "id": id, **who}
    tunnel = {"event": "decision", **ALLOWED, **about, "method": "CONNECT", "address": "192.0.2.10"}
    closing = {"event": "close", **about, "reason": "done", "seconds": round(dice.random() * 20, 3)}
    if luck < 0.05:
        other = {"host": f"t{int(5000 * dice.random() ** 4)}.tracker.example", "rule": None, "reason": "default_deny"}
        yield dice.choice(
            [
                tunnel | other | {"verdict": "deny"},
                tunnel | other | {"verdict": "deny", "id": None, "count": dice.randrange(2, 500)},
                tunnel | other | {"verdict": "would_deny"},
                {"event": "dns", **who, **other, "verdict": "deny", "reason": "direct_dns", "cause": "default_deny"},
            ]
        )
    elif host in OPERATIONS:
        yield tunnel
        up = down = 0
        for _ in range(dice.randrange(5)):
            request = {"method": "POST", "operation": dice.choice(OPERATIONS[host]).format(job=job)}
            if request["operation"] == "tool:deploy":
                yield tunnel | request | {"verdict": "deny", "reason": "content_not_allowed"}
                continue
            yield tunnel | request | ({"credential": CREDENTIALS[host]} if host in CREDENTIALS else {})
            moved = _bytes(dice)
            up, down = up + moved["bytes_up"], down + moved["bytes_down"]
            yield closing | request | moved | {"event": "request", "status": 200}
        yield closing | {"bytes_up": up, "bytes_down": down, "reported_up": up, "reported_down": down}
    else:
        yield tunnel
        moved = _bytes(dice)
        if luck > 0.95:
            yield {"event": "progress", **about, **moved}
            closing |= {"reported_up": moved["bytes_up"], "reported_down": moved["bytes_down"], "seconds": 90.5}
            moved = {name: 2 * size for name, size in moved.items()}
        yield closing | moved


def _bytes(dice):
    return {"bytes_up": int(2 ** (8 + 12 * dice.random())), "bytes_down": int(2 ** (9 + 15 * dice.random()))}
