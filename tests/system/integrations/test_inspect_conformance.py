"""Inspect AI's own checks of a provider, all in one sandbox."""

import pytest
from inspect_ai.util import SandboxUserUnsupportedError
from inspect_ai.util._sandbox import self_check
from inspect_ai.util._sandbox.self_check import *  # noqa: F403

from egressgate.integrations.inspect_ai import EgressgateConfig, EgressgateEnvironment
from tests.system.integrations import manual

pytestmark = pytest.mark.anyio
EXPECTED_FAILURES = manual.table("Expected failures with Inspect")


@pytest.fixture(scope="module")
async def environment(site):
    config = EgressgateConfig(**site.settings)
    environments = await EgressgateEnvironment.sample_init("checks", config, {})
    yield environments["default"]
    await EgressgateEnvironment.sample_cleanup("checks", config, environments, False)


@pytest.fixture
def sandbox_env(request, environment):
    if row := EXPECTED_FAILURES.get(request.node.originalname):
        request.applymarker(pytest.mark.xfail(reason=row[0], raises=SandboxUserUnsupportedError, strict=True))
    return environment


def test_each_expected_failure_is_one_of_the_checks():
    assert set() < EXPECTED_FAILURES.keys() < set(self_check.__all__)
