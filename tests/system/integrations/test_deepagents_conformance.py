"""LangChain's own checks of a sandbox back end, all in one sandbox."""

import pytest
from langchain_tests.integration_tests import SandboxIntegrationTests

from egressgate.integrations.deepagents import EgressgateSandbox
from tests.system.integrations import manual

pytestmark = pytest.mark.anyio
EXPECTED_FAILURES = manual.table("Expected failures with deepagents")


@pytest.fixture(autouse=True)
def expected_failure(request):
    if row := EXPECTED_FAILURES.get(request.node.originalname):
        request.applymarker(pytest.mark.xfail(reason=row[0], raises=AssertionError, strict=True))


class TestEgressgateSandbox(SandboxIntegrationTests):
    @pytest.fixture(scope="class")
    def sandbox(self, site):
        with EgressgateSandbox.start(**site.settings) as sandbox:
            # Two of the checks call `python`, a name that Debian does not have.
            sandbox.execute('mkdir -p ~/.local/bin && ln -s "$(command -v python3)" ~/.local/bin/python')
            yield sandbox

    def test_what_the_expected_failures_try_is_done_as_the_protocol_says(self, sandbox):
        assert all(hasattr(SandboxIntegrationTests, name) for name in EXPECTED_FAILURES)
        for name in ("a1.txt", "a2.txt", "ab.py", ".hidden", "folder/a1.txt", "a1.txt"):
            assert sandbox.write(f"/tmp/globbed/{name}", name).error is None
        for pattern, names in {
            "/*": "a1.txt a2.txt ab.py",
            ".*": ".hidden",
            "a[2-9].*": "a2.txt",
            "a?.py": "ab.py",
        }.items():
            found = sorted(match["path"] for match in sandbox.glob(pattern, "/tmp/globbed").matches)
            assert found == [f"/tmp/globbed/{name}" for name in names.split()]
