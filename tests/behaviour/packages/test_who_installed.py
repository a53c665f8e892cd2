"""One search says which agents got a release."""

import json
from contextlib import closing

import pytest

from egressgate.proxy.audit.filter import parse_filter
from tests.lab.registries import PyPI
from tests.lab.waiting import eventually


@pytest.mark.parametrize(
    ("typed", "found", "not_found"),
    [
        ("Foo_Bar==1.0", "foo-bar@1.0.0 foo-bar@1.0+cpu", "foo-bar foo-bar@1.0.1 foo-bar@1.0rc1 foobar@1.0"),
        ("foo@1.0-RC.1", "foo@1.0rc1", "foo@1.0"),
        ("@s/a-b@v1.2.3", "@s/a-b@1.2.3", "@s/a.b@1.2.3 a-b@1.2.3 @s/a-b@1.2.3-0"),
        ("g.example/!ab@2.0.0", "g.example/Ab@v2.0.0+incompatible", "g.example/Ab/v2@v2.0.0"),
        ("Foo.Bar@*", "foo-bar@1.0 foo-bar@x", "foo-bar foo-bar2@1.0"),
        ("Foo_*@1.*", "foo-bar@1.2", "foo-bar@2.1"),
        ("Foo_Bar", "foo-bar", "foo-bar@1.0"),
    ],
)
def test_any_spelling_finds_a_release(typed, found, not_found):
    wanted = parse_filter({"operation": f"package:{typed}"})
    recorded = f"{found} {not_found}".split()
    assert [each for each in recorded if wanted.accepts("operation", f"package:{each}")] == found.split()


def test_only_a_download_that_passed_counts(start, registry, dns, client):
    pypi = registry(PyPI)
    dns.answers[pypi.name] = ["127.0.0.1"]
    bad, good = pypi.add("Foo_Bar", "1.0.0"), pypi.add("Foo_Bar", "1.0.1")
    careful = pypi.rule(deny=["foo-bar@1.0.0"]) | {"id": "careful", "agents": ["careful"]}
    proxy = start([careful, pypi.rule() | {"agents": ["got-*", "looked", "other"]}])
    page = f"{pypi.index}foo-bar/"
    for agent, requests in {
        "got-1": [("GET", page), ("GET", bad.url)],
        "got-2": [("GET", bad.url)],
        "looked": [("GET", page), ("GET", f"{bad.url}.metadata"), ("HEAD", bad.url)],
        "other": [("GET", good.url)],
        "careful": [("GET", bad.url)],
    }.items():
        with closing(client(proxy, proxy.login(agent))) as http:
            assert {http.request(*each).is_success for each in requests} == {agent != "careful"}

    def counts(rows):
        return {row["agent"]: (row["passed"], row["refused"]) for row in rows}

    def summary():
        answer = proxy.admin("/api/v1/records/summary", proxy.token, operation=typed).json()
        return answer["covers"]["complete"] and answer

    typed, expected = "package:FOO.bar@1.0", {"got-1": (1, 0), "got-2": (1, 0), "careful": (0, 1)}
    assert counts(eventually(summary, 30)["agents"]) == expected
    assert counts(json.loads(proxy.cli("audit", "report", "--operation", typed, "--json").stdout)["agents"]) == expected
