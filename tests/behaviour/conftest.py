"""Every test in this folder runs twice: against `egressgate serve`, and against the addon under stock mitmdump."""

import pytest


@pytest.fixture(params=["serve", "mitmdump"])
def flavour(request):
    return request.param
