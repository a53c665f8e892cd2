"""A flood of refusals hides no other refusal from whoever ran the sandbox."""

FLOOD = "curl -s https://before.test; curl -s 'https://flood.test/[1-1800]'; curl -s https://after.test; true"


def test_a_sandbox_lists_what_came_before_and_after_a_flood(place):
    expected = [("before.test", 1), ("flood.test", 1800), ("after.test", 1)]
    with place.sandbox().start() as box:
        assert [(each.host, each.count) for each in box.exec(["sh", "-c", FLOOD]).refused] == expected
        assert [(each.host, each.count) for each in box.refusals()] == expected


def test_run_and_stop_list_them_too(user):
    ran = user.egressgate("run", "--backend", "process", "--", "sh", "-c", FLOOD)
    user.ok("sandbox", "start", "--name", "flooding", "--backend", "process")
    try:
        user.ok("sandbox", "exec", "flooding", "--", "sh", "-c", FLOOD)
    finally:
        stopped = user.egressgate("sandbox", "stop", "flooding")
    for result in (ran, stopped):
        assert [line for line in result.stderr.splitlines() if line.startswith("egressgate: refused")] == [
            "egressgate: refused before.test:443 (default_deny)",
            "egressgate: refused flood.test:443 (default_deny), 1800 times",
            "egressgate: refused after.test:443 (default_deny)",
        ]
