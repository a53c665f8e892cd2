"""LangChain's own checks of a sandbox back end, all in one sandbox."""

import pytest
from langchain_tests.integration_tests import SandboxIntegrationTests

from egressgate.integrations.deepagents import EgressgateSandbox

pytestmark = pytest.mark.anyio


class TestEgressgateSandbox(SandboxIntegrationTests):
    @pytest.fixture(scope="class")
    def sandbox(self, site):
        with EgressgateSandbox.start(**site.settings) as sandbox:
            # Two of the checks call `python`, a name that Debian does not have.
            sandbox.execute('mkdir -p ~/.local/bin && ln -s "$(command -v python3)" ~/.local/bin/python')
            yield sandbox
